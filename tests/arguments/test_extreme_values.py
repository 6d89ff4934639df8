"""Every argument of every command, at extreme values: it works, or it is refused in words."""

import contextlib
import dataclasses
import logging
import math
import typing

import pytest

from llm import cli
from llm.arguments import QuantArgument, limits
from llm.arguments.base import rules_of, validate_value
from llm.arguments.commands.table import COMMANDS
from llm.arguments.compat import megatron, translation
from llm.arguments.parsing.parser import build, read
from llm.arguments.parsing.values import without_none
from llm.errors import Faults, InputError
from tests.support.resource_limits import run_with_limits
from tests.test_release import RELEASE

DIGITS = "9" * 5000
DEEP = '{"a":' * 5000 + "1" + "}" * 5000
ODD_VALUES = [
    *("1e99", "-1e99", "1e-99", DIGITS, f"cuda:{DIGITS}", f'{{"{DIGITS}": "{DIGITS}"}}'),
    *(f"[{DIGITS}]", DEEP, '["a",' * 5000, "~nobody-at-all/x", "a\0b", "\ud800", "", "{}", "[[]]"),
]


def fields_of(verb):
    return {
        field.name: field for cls in COMMANDS[verb].classes for field in dataclasses.fields(cls)
    }


def number_type(field):
    kind = without_none(field.type)
    kind = typing.get_args(kind)[0] if typing.get_origin(kind) is list else kind
    return kind if kind in (int, float) else None


def numeric_fields():
    """Each once, under the first command that has it."""
    found = {}
    for verb in ("generate", *COMMANDS):
        for field in filter(number_type, fields_of(verb).values()):
            found.setdefault(field, "quant" if hasattr(QuantArgument, field.name) else verb)
    return [(verb, field.name) for field, verb in found.items()]


def extremes(field):
    """The least and the greatest value that the field takes."""
    bounds, is_whole = rules_of(field).bounds, number_type(field) is int
    most = limits.MAX_INTEGER if is_whole else limits.MAX_FLOAT
    least = bounds.get("at_least", -most)
    if "above" in bounds:
        least = max(math.nextafter(bounds["above"], math.inf), limits.MIN_FLOAT)
    if "below" in bounds:
        most = bounds["below"] - 1 if is_whole else math.nextafter(bounds["below"], 0)
    return least, bounds.get("at_most", most)


def test_every_number_has_limits():
    for verb, key in numeric_fields():
        field = fields_of(verb)[key]
        least, most = extremes(field)
        assert validate_value(field, least) in (least, [least]) and validate_value(field, most) in (
            most,
            [most],
        )
        for value in (2 * most + 1, least - abs(least) - 1, 1e-99, 10**5000, DIGITS, "nan", "inf"):
            with pytest.raises(InputError, match=f"^{key}.{{,90}}: must be"):
                validate_value(field, value)


def parse_odd_values(classes, keys):
    logging.disable(logging.WARNING)
    for key in keys:
        for value in ODD_VALUES:
            faults = Faults()
            # `run_command` explains an OSError too, such as that of too long a file name.
            with contextlib.suppress(InputError, OSError):
                given = read(classes, [f"--{key}={value}"], faults)
                build(
                    [c for c in classes if any(hasattr(c, k) for k in given.values)], given, faults
                )
            assert len(str(InputError(*faults))) < 2500, key


def parse_every_key():
    """Ours and other tools', each under the first command that takes it."""
    seen, count = set(), 0
    for verb, command in COMMANDS.items():
        fields = fields_of(verb)
        theirs = (translation.RULES | megatron.rules(verb)).items()
        known = {each: key for key, each in (*theirs, *fields.items()) if each not in seen}
        seen |= known.keys()
        parse_odd_values(command.classes, list(known.values()))
        count += len(known)
    return count


def test_no_value_of_any_key_crashes_the_parser():
    assert run_with_limits(parse_every_key)[0] > 100


STORED = RELEASE / "stored"
MODEL = f"--model_name_or_path={STORED}/base"
TRAIN = "--do_train --max_steps=2 --output_dir=out --device=cpu --disable_tqdm"
COMMAND_LINES = {
    "finetune": f"{MODEL} --dataset_name_or_path={STORED}/rows {TRAIN} --lora --do_eval",
    "quant": f"{MODEL} --dataset_name_or_path={STORED}/rows --output_dir=out --device=cpu "
    "--do_gptq --export_format=compressed-tensors --quant_type=a8w8",
    "merge": f"{MODEL} --lora_path={STORED}/adapter --output_dir=out",
    "generate": f"{MODEL} --dataset_name_or_path={STORED}/rows --device=cpu",
    "eval": f"{MODEL} --task=choice,ppl --data_path={STORED}/quiz.jsonl,{STORED}/text.jsonl "
    "--output_dir=out --device=cpu",
    "preprocess": f"--tokenizer_name_or_path={STORED}/base --input={STORED}/text.jsonl "
    "--output_prefix=out",
    "pretrain": f"--tokenizer_name_or_path={STORED}/base --input_dir={STORED}/text.jsonl {TRAIN} "
    "--num_layers=1 --hidden_size=8 --num_attention_heads=2 --max_seq_length=8 --do_eval "
    "--split=8,2",
    "convert": f"{MODEL} --output_dir=out",
    "report": f"--compare {STORED}/adapter {STORED}/adapter",
}
# What makes a key take effect, by a part of its name.
SWITCHES = {
    "pissa": "--pissa",
    "lora_ga": "--lora_ga --lora_rank=2",
    "lisa": "--lora=false --lisa_activated_layers=1",
    "badam": "--lora=false --use_badam",
    "adalora": "--adalora --max_steps=8",
    "model_max_length": "--longlora",
    "prefix": "--lora=false --prefix_tuning",
    "neftune": "--neftune",
    "block": "--weight_quantize_algo=nf4",
    "llamapro": "--lora=false --weight_quantize_algo=none",
    "galore": "--lora=false --use_galore --galore_rank=4",
    "recompute": "--recompute",
    "scale_loss": "--fp16",
    "mix_ratio": f"--train_dataset_mix_ds={STORED}/text.jsonl",
    "epochs": "--max_steps=-1",
    "train_samples": "--max_steps=-1",
    "rampup_save": "--rampup_batch_size=4,2,16",
    "shift": "--shift --export_format=null",
    "smooth": "--smooth --smooth_piecewise_search",
    "awq": "--do_awq",
    "autoclip": "--auto_clip --do_gptq=false --do_ptq",
    "top_": "--temperature=0.7",
    "temperature": "--top_k=0",
    "virtual": "--pipeline_parallel_degree=2",
    "global_batch": "--per_device_train_batch_size=1",
    "seq_length": "--per_device_train_batch_size=1 --per_device_eval_batch_size=1",
    "repetition": "--temperature=1e-30",
}
# At their limits, these ask for much work or many processes. A dry run must still answer.
ONLY_PLANNED = {
    *("max_steps", "num_train_epochs", "train_samples", "nproc_per_node", "world_size"),
    *("lora_rank", "adalora_init_r", "num_prefix_tokens", "global_batch_size", "num_layers"),
    *("hidden_size", "kv_channels", "ffn_hidden_size", "multiple_of", "vocab_size"),
}


# Seconds each, so only in the thorough suite.
SLOW = {"num_layers", "pad_to_multiple_of", "smooth_k_piece", "world_size"}


def run_at_limits(verb, keys, folder):
    """Returns each run's exit status. A traceback ends the process."""
    statuses = []
    for key in keys:
        words = [verb, *COMMAND_LINES[verb].split()]
        words += [w for part, flags in SWITCHES.items() if part in key for w in flags.split()]
        words += ["--dry_run"] if key in ONLY_PLANNED and verb != "eval" else []
        for value in extremes(fields_of(verb)[key]):
            (here := folder / str(len(statuses))).mkdir()
            print(f"--{key}={value}", flush=True)
            with contextlib.chdir(here):
                statuses.append(cli.main([*words, f"--{key}={value}"]))
    return statuses


@pytest.mark.parametrize("verb", COMMAND_LINES)
def test_a_command_works_or_explains_at_each_numbers_limits(verb, tmp_path, thorough):
    keys = [key for its_verb, key in numeric_fields() if its_verb == verb]
    keys = keys if thorough else [key for key in keys if key not in SLOW][::6]
    statuses, printed = run_with_limits(run_at_limits, verb, keys, tmp_path)
    stopped = {143} if "exit_duration_in_mins" in keys else set()  # as on SIGTERM
    assert set(statuses) <= {0, 1, 2} | stopped and 0 in statuses
    assert printed.count("error: ") == sum(map(bool, statuses))
