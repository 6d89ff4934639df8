"""A base model learns to stop, and to write tokens whose rows it never trained."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import GenerationConfig

from llm import cli
from llm.errors import InputError
from llm.training import trainer as trainer_module
from llm.training.untrained_tokens import IDENTITY_KEY, UntrainedTokenFix
from tests.parallel.test_layouts import STEPS, assert_same_run, on
from tests.support import stock, tiny
from tests.support.processes import run_on_ranks
from tests.support.tuning import logits, trained, trainer_for

EOS, START, END = 0, 1, 2
PROMPT = [START, 7, 8, END, START]
ROWS = [{"input_ids": [*PROMPT, 9, END], "labels": [-100] * len(PROMPT) + [9, END]}]


def base_model(folder, untrained=(END,), family="qwen3", value=None):
    """The untrained tokens share a row with the spare ones, which win ties by being longer."""
    model = tiny.model(family)
    rows = model.lm_head.weight.data
    rows[502:] = 1.01 * rows[500]
    rows[list(untrained)] = rows[500].clone() if value is None else value
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def reply(folder):
    model = AutoPeftModelForCausalLM.from_pretrained(folder)
    config = GenerationConfig.from_pretrained(folder, max_new_tokens=5)
    return model.generate(torch.tensor([PROMPT]), generation_config=config)[0, 5:].tolist()


@pytest.mark.parametrize(("untrained", "stop"), [([END], EOS), ([EOS, END], END)])
def test_a_lora_on_a_base_model_learns_to_stop(untrained, stop, tmp_path):
    base = base_model(tmp_path / "base", untrained)
    trained(base, out := tmp_path / "out", rows=ROWS, lora=True, max_steps=25)
    assert reply(out) == [9, stop]
    weights = load_file(out / "adapter_model.safetensors")
    assert all("lora_" in name for name in weights) == (stop == EOS)


@pytest.mark.parametrize(
    "keys",
    [
        {"lora": True},
        {"lora": True, "weight_quantize_algo": "weight_only_int8"},
        {"prefix_tuning": True, "num_prefix_tokens": 2},
        {"freeze_trainable_layers": 1},
        {"llamapro_num_new_blocks": 1},
    ],
    ids=str,
)
@pytest.mark.parametrize("value", [None, 0.0])
def test_every_frozen_head_gets_a_trained_end_as_its_target(keys, value, tmp_path):
    trainer = trainer_for(base_model(tmp_path / "base", value=value), tmp_path / "o", ROWS, **keys)
    batch = stock.padded(ROWS)
    batch["labels"][0, -1] = EOS
    assert trainer.evaluate(ROWS)["eval_loss"] == pytest.approx(trainer.model(**batch).loss.item())
    assert "to end with <|endoftext|>" in trainer.fallbacks[-1]


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"lora": True, "additional_target": "lm_head"},
        {"lora": True, "new_special_tokens": "<|im_end|>"},
    ],
    ids=str,
)
def test_a_row_that_is_trained_anyway_keeps_its_token(keys, tmp_path):
    trainer = trainer_for(base_model(tmp_path / "base"), tmp_path / "out", ROWS, **keys)
    assert trainer.token_fix == UntrainedTokenFix()


@pytest.mark.parametrize("family", ["llama", "qwen3"], ids=["tied", "untied"])
@pytest.mark.parametrize(
    "keys",
    [{"lora": True, "new_tokens": "zork"}, {"adalora": True}, {"freeze_trainable_layers": 1}],
    ids=str,
)
def test_other_untrained_tokens_get_their_rows_trained(keys, family, tmp_path):
    base, out = base_model(tmp_path / "base", [START, END], family), tmp_path / "out"
    rows = [{"input_ids": PROMPT, "labels": PROMPT}]
    before = trainer_for(base, out, [{"input_ids": [5, 6], "labels": [5, 6]}], **keys).model
    trainer = trainer_for(base, out, rows, **keys)
    assert (trainer.token_fix.replaced_end, trainer.token_fix.rows) == ((END, EOS), [START])
    assert torch.equal(logits(trainer.model), logits(before))

    model = trained(base, out, rows=rows, **keys).model
    heads = [each.get_output_embeddings().weight for each in (before, model)]
    assert not torch.equal(heads[0][START], heads[1][START])
    if "freeze_trainable_layers" not in keys:
        assert torch.equal(heads[0][END:500], heads[1][END:500])
        loaded = AutoPeftModelForCausalLM.from_pretrained(out)
        torch.testing.assert_close(logits(loaded), logits(model), atol=1e-4, rtol=0)


def test_a_prefix_that_cannot_learn_a_token_is_refused(tmp_path):
    base = base_model(tmp_path / "base", [EOS, END])
    with pytest.raises(InputError, match=r"teaches <\|im_end\|>.* Use LoRA"):
        trainer_for(base, tmp_path / "out", ROWS, prefix_tuning=True)


def test_a_merge_and_an_export_are_scored_with_the_end_that_was_learned(job, tmp_path):
    job.keys |= {"model_name_or_path": base_model(tmp_path / "base"), "do_eval": True}
    job.run(lora=True, max_steps=2)
    merged, scored = tmp_path / "merged", tmp_path / "scored"
    assert cli.main(["merge", f"--lora_path={job.out}", f"--output_dir={merged}"]) == 0
    job.run(model_name_or_path=merged, do_train=False, output_dir=scored)
    loss = job.record()["results"]["eval_loss"]
    assert job.record(scored)["results"]["eval_loss"] == pytest.approx(loss, rel=1e-4)

    words = [f"--dataset_name_or_path={job.keys['dataset_name_or_path']}", "--do_eval", "--do_ptq"]
    words += [f"--lora_path={job.out}", f"--output_dir={(export := tmp_path / 'export')}"]
    assert cli.main(["quant", *words, "--quant_type=weight_only_int8", "--device=cpu"]) == 0
    assert job.record(export)["results"]["float_eval_loss"] == pytest.approx(loss, rel=1e-4)


@pytest.mark.parametrize("is_old", [False, True])
def test_a_run_resumes_as_it_began(is_old, job, tmp_path, monkeypatch):
    job.keys |= {"model_name_or_path": base_model(tmp_path / "base", [START, END], "llama")}
    job.keys |= {"lora": True, "train_on_prompt": True, "max_steps": 2, "save_steps": 1}
    with monkeypatch.context() as patch:
        if is_old:
            patch.setattr(trainer_module, "fix_untrained_tokens", lambda *_: UntrainedTokenFix())
            patch.setattr(UntrainedTokenFix, "identity", lambda _: {})
        job.run()
    job.run(resume_from_checkpoint=job.out / "checkpoint-1", output_dir=(out := tmp_path / "next"))
    assert job.weights(out) == job.weights()
    manifest = json.loads((out / "checkpoint-2/checkpoint.json").read_text())
    expected = None if is_old else {"end": [END, EOS], "rows": [START]}
    assert manifest["identity"][IDENTITY_KEY] == expected


def test_divided_runs_learn_the_same(job, tmp_path):
    job.keys |= STEPS | {"lora": True, "max_steps": 2}
    rows = {"train_on_prompt": True}
    tied, untied = (base_model(tmp_path / f, [START, END], f) for f in ("llama", "qwen3"))
    cases = [
        (rows | {"model_name_or_path": tied}, {"sharding": "stage3"}),
        (rows | {"model_name_or_path": untied}, {"sharding": "stage2"}),
        (rows | {"model_name_or_path": tied, "lora_path": job.out / "0"}, {"sharding": "stage1"}),
        ({"model_name_or_path": untied}, {"tensor_parallel_degree": 2}),
    ]
    commands = []
    for number, (keys, layout) in enumerate(cases):
        assert "never learned" in job.run(**keys, **on(1, {}), output_dir=job.out / str(number))
        commands.append(job.words(**keys, **on(2, layout), output_dir=job.out / f"{number}-2"))
    run_on_ranks(2, *commands)
    for number in range(len(cases)):
        assert_same_run(job.out / str(number), job.out / f"{number}-2")
