"""The translate command: another tool's config as one of ours."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from llm.arguments.base import rules_of
from llm.arguments.compat.translation import Translation
from llm.arguments.parsing.parser import Classes, fields_of, read, read_keys
from llm.arguments.parsing.run_records import read_run_record
from llm.errors import Faults, InputError

# Any of these keys shows which command a config is for. The first match counts.
_SIGNS = {
    "quant": (
        *("export_quantization_bit", "quant_n_samples", "quant_batch_size", "to_ollama"),
        *("do_ptq", "do_gptq", "do_awq", "do_qat"),
    ),
    "merge": ("export_dir", "merge_lora"),
    "tokenize": ("to_cached_dataset",),
    "convert": ("saver", "loader", "load_dir"),
    "preprocess": ("output_prefix",),
    "pretrain": ("input_dir", "data_path", "train_iters", "train_samples", "num_layers"),
    "finetune": (
        *("stage", "do_train", "do_eval", "do_predict", "tuner_type", "train_type"),
        *("dataset", "dataset_name_or_path", "train_dataset", "cached_dataset"),
    ),
    "generate": ("infer_backend", "prompt"),
}


class Translated(NamedTuple):
    command: str
    given: Translation
    # Our keys and their values, and the secret keys that were left out of them.
    config: dict[str, Any]
    secrets: list[str]


def command_for(keys: Mapping[str, Any]) -> str:
    """The command that runs a config, since other tools divide the work differently."""
    given = {key for key, value in keys.items() if str(value).lower() not in ("none", "false")}
    if keys.get("quant_method") and given.isdisjoint(("tuner_type", "train_type")):
        return "merge" if keys["quant_method"] == "bnb" else "quant"  # `swift export`
    if "export_dir" in str(keys.get("peft_config")):
        return "merge"
    found = (command for command, signs in _SIGNS.items() if not given.isdisjoint(signs))
    return next(found, "merge" if "fine_tuning" in given else "finetune")


def translate_config(argv: Sequence[str], commands: Mapping[str, Classes]) -> Translated:
    """Reads `[COMMAND] [CONFIG] [--key value ...]`. It checks the values, but opens no path."""
    faults, words = Faults(), list(argv)
    if words[0] in commands:
        command = words.pop(0)
    elif not words[0].startswith("--") and (record := read_run_record(words[0])):
        command = str(record.get("command"))
        if command not in commands:
            raise InputError(f"{words[0]} is the record of no command that takes a config.")
    else:
        config, flags = read_keys(words, {}, Faults())
        command = command_for(config | flags)
    given = read(commands[command], words, faults, command=command)
    faults.raise_any()
    fields = fields_of(commands[command])
    secrets = [name for name in given.values if rules_of(fields[name]).secret]
    config = {n: given.values[n] for n in fields if n in given.values and n not in secrets}
    return Translated(command, given, config, secrets)
