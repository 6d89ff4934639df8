"""Input past a limit gets a short refusal, under a cap on memory and time."""

import io
import json
import shutil

import pytest
import torch

from llm import cli
from llm.arguments import GenerateArgument, TrainingArguments
from llm.arguments.commands.finetune import parse_finetune
from llm.arguments.commands.sweep import parse_sweep
from llm.arguments.limits import MAX_CONFIG_SIZE
from llm.data.formats.rows import MAX_CHARACTERS
from llm.errors import InputError
from llm.inference import Predictor
from quantization.algorithms.gptq import corrected
from quantization.errors import QuantizationError
from tests.support import tiny
from tests.support.resource_limits import refusal_message, run_with_limits

DIGITS = "9" * 5000
ALIASES = "a0: &a0 [x, x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 10)}]\n" for n in range(1, 9)
)
LONG_ALIASES = f"a: &a {'x' * 100_000}\nb: [{', '.join(['*a'] * 1000)}]"
CONFIGS = {
    "aliases.yaml": (ALIASES, "once its aliases are expanded"),
    "long_aliases.yaml": (LONG_ALIASES, "once its aliases are expanded"),
    "loop.yaml": ("columns: &a [*a]", "nested more than 64"),
    "deep.yaml": ("columns: " + "[" * 100 + "]" * 100, "nested more than 64"),
    "deep.json": ('{"columns":' * 5000 + "1" + "}" * 5000, "nested more than 64"),
    "digits.json": (f'{{"seed": {DIGITS}}}', "thousands of digits"),
    "keys.json": (json.dumps(dict.fromkeys(map(str, range(50_000)))), "more than 1,000 keys"),
    "large.json": (" " * MAX_CONFIG_SIZE + "{}", "more than 4,000,000 characters"),
    "quotes.args": ('--prompt "' + r"\"" * 50_000, "no closing quotation"),
    "word.args": ('--prompt "' + "a b" * 10**6, "word of more than 131,072"),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_past_a_limit(name, tmp_path):
    text, message = CONFIGS[name]
    (tmp_path / name).write_text(text)
    assert message in refusal_message("finetune", tmp_path / name)


def test_an_endless_config():
    assert "more than 4,000,000 characters" in refusal_message("finetune", "/dev/zero")


def test_ordinary_aliases_are_expanded(tmp_path):
    text = "output_dir: out\nvariants:\n  a: &lora {lora: true}\n  b: *lora\n"
    (tmp_path / "sweep.yaml").write_text(text)
    runs = parse_sweep([str(tmp_path / "sweep.yaml")]).runs()
    assert dict(runs) == {"a": {"lora": "true"}, "b": {"lora": "true"}}


@pytest.mark.parametrize(
    ("verb", "flags", "message"),
    [
        ("quant", "--do_gptq --gptq_damping 1e99", "'1e99': must be at most 1,000,000"),
        ("pretrain", "--num_layers 1e6", "num_layers = '1e6': must be at most 1,024"),
        ("pretrain", "--max_seq_length 1e10", "'1e10': must be at most 16,777,216"),
        ("pretrain", "--max_seq_length 1e7 --dry_run", "micro-batch 20,000,000 tokens"),
        ("pretrain", "--init_method_std 2", "init_method_std = '2': must be at most 1."),
        ("pretrain", "--rampup_batch_size 1 1 1e15", "over 1,000,000 steps"),
        ("pretrain", "--gradient_accumulation_steps 1e7", "step would take 20,000,000"),
        ("pretrain", "--input_dir 1e999 a 1 b", "a weight must be between"),
        ("pretrain", f"--split {DIGITS},1", "must be up to three shares"),
        ("finetune", "--pad_to_multiple_of 1e12", "'1e12': must be at most 65,536"),
        ("finetune", "--pad_to_max_length --max_length 1e12", "gives a micro-batch"),
        ("finetune", "--max_steps 1e12 --dry_run", "'1e12': must be at most 2,147,483,648"),
        ("finetune", "--lora --lora_rank 1e99", "'1e99': must be at most 1,048,576"),
        ("finetune", "--columns " + '{"a":' * 5000 + "1" + "}" * 5000, "nested more than 64"),
        ("finetune", f"--seed {DIGITS}", "must be a whole number"),
        ("finetune", f"--no_recompute_layers [{DIGITS}]", "thousands of digits"),
        ("finetune", "--nproc_per_node 1e5", "must be at most 256"),
        ("generate", "--prompt Hi --temperature 1e-99", "must be between 1e-30 and 1e+30"),
    ],
    ids=lambda value: value[:30],
)
def test_a_flag_past_a_limit(verb, flags, message, job, pretrain, model_dir):
    keys = {"pretrain": pretrain.argv(), "generate": [f"--model_name_or_path={model_dir}"]}
    assert message in refusal_message(verb, *keys.get(verb, job.argv()), *flags.split())
    assert not job.out.exists()


def test_a_sweep_past_its_limit(tmp_path):
    keys = ("seed", "data_seed", "lora_rank", "max_steps", "warmup_steps", "max_samples")
    grid = json.dumps({key: list(range(1, 11)) for key in keys})
    assert "more than 5,000 runs" in refusal_message(
        "sweep", "--output_dir", tmp_path, "--grid", grid
    )


def test_a_hostfile_past_its_limit(tmp_path):
    for slots, message in {"99999": "at most 256 slots", DIGITS: "line 1: must be"}.items():
        (tmp_path / "hosts").write_text(f"node slots={slots}")
        with pytest.raises(InputError, match=message):
            TrainingArguments(hostfile=str(tmp_path / "hosts"))


def test_an_error_stays_short(job):
    with pytest.raises(InputError) as caught:
        parse_finetune([*job.argv(device="x" * 10**6), *(f"--key{n}=1" for n in range(60))])
    assert str(caught.value).endswith("And 21 more.") and len(str(caught.value)) < 3000
    shown = str(InputError(caught.value.faults[-1]))
    assert shown.startswith("device = 'xx") and "must be auto" in shown and len(shown) < 1000


def test_a_dry_run_plans_the_most_steps(job):
    status, printed = run_with_limits(cli.main, job.words(max_steps=2**31, dry_run=True))
    assert status == 0 and "2,147,483,648 steps" in printed


def factor_an_infinite_hessian():
    with pytest.raises(QuantizationError, match="not finite"):
        corrected(torch.ones(4, 4), torch.full((4, 4), torch.inf), torch.ones(4, 4), 9, 0.01)


def test_gptq_gives_up_on_a_hessian_that_no_damping_can_fix():
    run_with_limits(factor_an_infinite_hessian)


def test_the_least_temperature_is_greedy(tokenizer):
    def reply(**keys):
        args = GenerateArgument(max_new_tokens=6, repetition_penalty=1e-6, **keys)
        return Predictor(model, tokenizer, args).generate(["Hi"])[0].tokens

    model = tiny.model(initializer_range=1.0)
    model.model.norm.weight.data *= 100
    assert reply(temperature=1e-30) == reply()


def test_a_prompt_past_the_limit(tokenizer, model_dir, monkeypatch, capsys):
    with pytest.raises(InputError, match="more than 16,000,000 characters"):
        Predictor(tiny.model(), tokenizer).generate(["x" * (MAX_CHARACTERS + 1)])
    monkeypatch.setattr("sys.stdin", piped := io.StringIO("x" * (MAX_CHARACTERS + 9)))
    assert cli.main(["generate", f"--model_name_or_path={model_dir}"]) == 2
    assert "more than 16,000,000" in capsys.readouterr().err and piped.read()


def run_with_damaged_caches(words, out, cache):
    """Each file of the cache in turn: all zeros, zeros after its start, and cut in half."""
    damages = (lambda b: bytes(len(b)), lambda b: b[:-40] + bytes(40), lambda b: b[: len(b) // 2])

    def weights():
        shutil.rmtree(out, ignore_errors=True)
        assert cli.main(words) == 0
        return (out / "model.safetensors").read_bytes()

    clean = weights()
    for patterns, chosen in {
        "*.index": damages,
        "*.bin": damages[:1],
        "*.json": damages[:1],
    }.items():
        for damage in chosen:
            files = list(cache.rglob(patterns))
            assert files
            for file in files:
                file.write_bytes(damage(file.read_bytes()))
            assert weights() == clean, patterns


def test_a_damaged_index_or_corpus_cache_is_built_again(pretrain, tmp_path):
    words = pretrain.words(data_cache=tmp_path / "cache", max_steps=1, save_strategy="no")
    run_with_limits(run_with_damaged_caches, words, pretrain.out, tmp_path / "cache")
