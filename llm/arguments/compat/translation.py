"""Runs the translation tables: the keys of any tool go in, and the command's own come out."""

import dataclasses
import difflib
import fnmatch
import json
import logging
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import Field, dataclass
from typing import Any, NamedTuple

from llm.arguments.base import is_option, validate_value
from llm.arguments.compat import megatron, paddle, post_training, preference, spellings, swift
from llm.arguments.compat.llamafactory import defaults as llamafactory
from llm.arguments.compat.llamafactory import keys as llamafactory_keys
from llm.arguments.compat.llamafactory import v1 as llamafactory_v1
from llm.arguments.compat.rules import Config, GivenKey, Meaning, Rule, Tool, reads_as
from llm.arguments.parsing.credentials import TOKEN_KEY
from llm.errors import Faults, InputError

logger = logging.getLogger(__name__)

Fields = Mapping[str, Field[Any]]

# A config belongs to the first of these that recognizes it.
TOOLS = (
    llamafactory_v1.TOOL,
    swift.TOOL,
    paddle.PADDLEFORMERS,
    post_training.PADDLENLP,
    preference.PADDLENLP,
    megatron.TOOL,
    llamafactory.TOOL,
    preference.TRL,
)
# Spellings that mean the same in every config: plain other names, and rules.
KEYS = spellings.KEYS | llamafactory_keys.KEYS
RULES = paddle.RULES | megatron.PARALLEL_RULES | spellings.RULES | llamafactory_keys.RULES
RULES |= preference.RULES | post_training.RULES
# Keys that say the same thing in different ways. A flag for one overrides them all in a config.
_RIVALS = (
    {
        *("dataset_name_or_path", "task_name_or_path", "dataset"),
        *(
            "train_dataset",
            "train_dataset_path",
            "cached_dataset",
            "train_datasets",
            "dataset_name",
        ),
    },
    {
        *("val_size", "split_dataset_ratio", "eval_dataset"),
        *("val_dataset", "eval_dataset_path", "cached_val_dataset"),
        *("dev_dataset_path", "eval_datasets"),
    },
    {"max_steps", "train_iters", "train_samples"},
    {"gradient_accumulation_steps", "global_batch_size"},
    {
        "warmup_steps",
        "lr_warmup_iters",
        "warmup_samples",
        "lr_warmup_samples",
        "lr_warmup_fraction",
    },
    {"warmup_ratio", "lr_warmup_fraction"},
    {"eval_samples", "eval_iters"},
    {"tokenizer_name_or_path", "tokenizer_model"},
)
# A field that only one command has, for the commands whose rules differ.
_COMMAND_FIELDS = {
    "max_seq_length": "pretrain",
    "output_prefix": "preprocess",
    "saver": "convert",
    "max_shard_size": "merge",
    "do_train": "finetune",
}


class _Entry(NamedTuple):
    key: str
    value: Any
    in_config: bool


@dataclass
class Translation:
    # The tool whose config this is, unless it is ours.
    tool: Tool | None = None
    # Our keys, with checked values.
    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    # Those of them that were typed as another key, with that key.
    typed: dict[str, str] = dataclasses.field(default_factory=dict)
    # Those of them that came from the config, and not from a flag or a tool's defaults.
    from_config: set[str] = dataclasses.field(default_factory=set)
    # Other tools' keys that have no effect here, with the reason.
    ignored: dict[str, str] = dataclasses.field(default_factory=dict)
    # The keys whose values had to be left out.
    rejected: set[str] = dataclasses.field(default_factory=set)

    def as_typed(self, text: str) -> str:
        """A message about our keys, with the user's own name before the first mention of each."""
        for ours, typed in self.typed.items():
            text = re.sub(rf"(?<![\w'/.-]){ours}(?![\w'/-])", f"{typed} ({ours})", text, count=1)
        return text


def our_name(key: str, fields: Fields) -> str:
    return key if key in fields else KEYS.get(key, key)


def rule_for(key: str, fields: Fields, tool: Tool | None = None) -> Rule | None:
    """The rule for a key in a config of `tool`. A field that a user added never has one."""
    tables = [tool.rules if tool else {}, megatron.rules(_command_of(fields)), RULES]
    if key in fields:
        found = (table[key] for table in tables if key in table and is_option(fields[key]))
        return next(found, None)
    tables += [other.rules for other in TOOLS]
    exact = [table[key] for table in tables if key in table]
    patterns = (pair for table in tables for pair in table.items() if "*" in pair[0])
    matching = (rule for pattern, rule in patterns if fnmatch.fnmatchcase(key, pattern))
    return exact[0] if exact else next(matching, None)


def translate(
    config: Mapping[str, Any],
    flags: Mapping[str, Any],
    fields: Fields,
    faults: Faults,
    command: str | None = None,
) -> Translation:
    """Flags override the config, in whichever spelling, and both override a tool's defaults."""
    config, flags, command = dict(config), dict(flags), command or _command_of(fields)
    base = config or flags
    own = {name for name, field in fields.items() if not is_option(field)}
    signs = base.keys() - own, flags.keys() - own
    tool = next((tool for tool in TOOLS if tool.recognizes(*signs, command)), None)
    result = Translation(tool)
    with faults.gather():
        result.ignored |= tool.prepare(base, flags) if tool else {}

    entries = _merged(config, flags, fields, faults)
    ours = _in_our_keys(entries, fields, command, result, faults)
    for name, (key, value, in_config) in ours.items():
        if (value := value if name in own else spellings.our_value(name, value)) is not None:
            if key != name:
                result.typed[name] = key
            if in_config:
                result.from_config.add(name)
            try:
                result.values[name] = validate_value(fields[name], value)
            except InputError as error:
                faults += map(result.as_typed, error.faults)
                result.rejected.add(name)
    if renamed := [f"{key} as {name}" for name, key in result.typed.items()]:
        logger.info(f"Reading {', '.join(renamed)}.")  # later messages know only our names

    typed = {key: value for key, value, _ in entries.values() if value is not None}
    known = Config(typed, result.values, fields.keys() - own, command)
    defaults = [*(tool.defaults(known) if tool else ())]
    defaults += [*megatron.implied_defaults(known), *llamafactory.implied_defaults(known)]
    _fill(result, defaults, known.fields)
    return result


def _command_of(fields: Fields) -> str | None:
    signs = (name for name in _COMMAND_FIELDS if name in fields and is_option(fields[name]))
    return _COMMAND_FIELDS.get(next(signs, ""))


def _merged(
    config: dict[str, Any], flags: dict[str, Any], fields: Fields, faults: Faults
) -> dict[str, _Entry]:
    """Every key that counts, under our name if it has one, in the order in which they came."""
    entries: dict[str, _Entry] = {}
    for key, value in config.items():
        if (name := our_name(key, fields)) in entries:
            faults.append(f"{entries[name].key} is given twice, once as {key}. Keep one.")
        entries[name] = _Entry(key, value, True)
    for rivals in _RIVALS:
        if any(flags.get(key) for key in rivals):
            entries = {name: entry for name, entry in entries.items() if name not in rivals}
    for key, value in flags.items():
        entries.pop(name := our_name(key, fields), None)
        entries[name] = _Entry(key, value, False)
    return entries


def _in_our_keys(
    entries: dict[str, _Entry],
    fields: Fields,
    command: str | None,
    result: Translation,
    faults: Faults,
) -> dict[str, _Entry]:
    ours: dict[str, _Entry] = {}
    others = {name: entry.value for name, entry in entries.items()}
    for name, (key, value, in_config) in entries.items():
        try:
            given = GivenKey(key, value, others, fields, command)
            meaning = _meaning(name, given, fields, result.tool)
        except InputError as error:
            faults += error.faults
            result.rejected.add(name)
            continue
        if isinstance(meaning, str):
            result.ignored[key] = meaning
            continue
        for field, meant in meaning.items():
            before = ours.get(field)
            if in_config and before and before.value is not None:
                if meant is None:
                    continue
                if not (reads_as(before.value, meant) or reads_as(meant, before.value)):
                    faults.append(f"{before.key} and {key} contradict each other. Keep one.")
            ours[field] = _Entry(key, meant, in_config)
    return ours


def _meaning(name: str, given: GivenKey, fields: Fields, tool: Tool | None) -> Meaning:
    rule = rule_for(name, fields, tool)
    if not rule and name == given.key and name not in fields:
        raise InputError(_unknown(name, fields, tool))
    if given.value is None:
        return {name: None} if name in fields else {}
    meaning = rule(given) if rule else {name: given.value}
    if isinstance(meaning, str) or meaning.keys() <= fields.keys():
        return meaning
    return "this command has no use for it"


def _fill(
    result: Translation, defaults: Iterable[tuple[str, Any]], fields: Collection[str]
) -> None:
    """Sets the defaults of the keys that were not given. The first default for a key counts."""
    filled: dict[str, Any] = {}
    for name, value in defaults:
        if name in fields and name not in result.values and name not in result.rejected:
            filled.setdefault(name, value)
    if filled:
        shown = ", ".join(f"{name} = {json.dumps(value)}" for name, value in filled.items())
        whose = result.tool.name if result.tool else "another tool"
        logger.info(f"These are {whose}'s arguments, so its defaults apply: {shown}.")
    result.values |= filled


def _unknown(key: str, fields: Fields, tool: Tool | None) -> str:
    """Suggests a key only for a likely typo or abbreviation. A wrong guess would mislead."""
    from llm.arguments.commands.table import COMMANDS  # that module imports this one

    # One quoted word may hold both a flag and its token.
    key = key[: found.end() if (found := TOKEN_KEY.search(key)) else 80]
    owners = [
        f"`sculler {name}`"
        for name, command in COMMANDS.items()
        if any(key in vars(cls)["__dataclass_fields__"] for cls in command.classes)
    ]
    spelled = [*KEYS, *RULES, *megatron.rules(_command_of(fields)), *(tool.rules if tool else ())]
    near = difflib.get_close_matches(key, [*fields, *spelled], cutoff=0.75)
    near = [name for name in near if _is_typo(key, name)]
    near += [name for name in fields if key and name.startswith(key)]
    if owners:
        return f"Unknown key {key!r:.80} for this command. It is a key of {', '.join(owners)}."
    way_out = f"Did you mean {near[0]}?" if near else "--help lists the keys."
    return f"Unknown key {key!r:.80}. {way_out}"


def _is_typo(key: str, name: str) -> bool:
    """Whether the two differ by a few letters, and not by a whole word such as min for max."""
    typed, meant = set(key.split("_")), set(name.split("_"))
    wrong, missing = "".join(sorted(typed - meant)), "".join(sorted(meant - typed))
    if "*" in name or (wrong and not missing):
        return False
    return not wrong or difflib.SequenceMatcher(None, wrong, missing).ratio() >= 0.7
