"""Runs the translation tables: the keys of any tool go in, and the command's own come out."""

import dataclasses
import difflib
import fnmatch
import json
import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import Field, dataclass
from typing import Any, NamedTuple

from llm.arguments.base import validate_value
from llm.arguments.compat import megatron, spellings
from llm.arguments.compat.llamafactory import defaults as llamafactory
from llm.arguments.compat.llamafactory import keys as llamafactory_keys
from llm.arguments.compat.rules import GivenKey, Meaning, Rule, reads_as
from llm.arguments.parsing.credentials import TOKEN_KEY
from llm.errors import Faults, InputError

logger = logging.getLogger(__name__)

Fields = Mapping[str, Field[Any]]

KEYS = spellings.KEYS | llamafactory_keys.KEYS
RULES = spellings.RULES | llamafactory_keys.RULES
# Keys that say the same thing in different ways. A flag for one overrides them all in a config.
_RIVALS = (
    {"dataset_name_or_path", "task_name_or_path", "dataset"},
    {"val_size", "eval_dataset"},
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


class _Said(NamedTuple):
    key: str
    value: Any
    in_config: bool


@dataclass
class Translation:
    # Our keys, with checked values.
    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    # Those of them that were typed as another key, with that key.
    typed: dict[str, str] = dataclasses.field(default_factory=dict)
    # Other tools' keys that have no effect here, with the reason.
    ignored: dict[str, str] = dataclasses.field(default_factory=dict)
    # The keys whose values had to be left out.
    rejected: set[str] = dataclasses.field(default_factory=set)

    def as_typed(self, text: str) -> str:
        """A message about our keys, with the user's own name before the first mention of each."""
        for ours, typed in self.typed.items():
            text = re.sub(rf"(?<![\w'/.-]){ours}(?![\w'/-])", f"{typed} ({ours})", text, count=1)
        return text


def rule_for(key: str, fields: Fields) -> Rule | None:
    rules = RULES | megatron.rules(fields)
    if key in rules or key in fields:
        return rules.get(key)
    return next((rules[p] for p in rules if "*" in p and fnmatch.fnmatchcase(key, p)), None)


def translate(
    config: Mapping[str, Any], flags: Mapping[str, Any], fields: Fields, faults: Faults
) -> Translation:
    """Flags override the config, in whichever spelling, and both override a tool's defaults."""
    result, config, flags = Translation(), dict(config), dict(flags)
    base = config or flags
    is_llamafactorys = llamafactory.is_its_config(base, flags)
    for key, reason in llamafactory.false_friends(base, flags) if is_llamafactorys else ():
        del base[key]
        if reason and key not in flags:
            result.ignored[key] = reason

    said = _merged(config, flags, faults)
    for name, (key, value, _) in _in_our_keys(said, fields, result, faults).items():
        if (value := spellings.our_value(name, value)) is not None:
            if key != name:
                result.typed[name] = key
            try:
                result.values[name] = validate_value(fields[name], value)
            except InputError as error:
                faults += map(result.as_typed, error.faults)
                result.rejected.add(name)
    if renamed := [f"{key} as {name}" for name, key in result.typed.items()]:
        logger.info(f"Reading {', '.join(renamed)}.")  # later messages know only our names

    typed = {key: value for key, value, _ in said.values() if value is not None}
    _fill(result, "Megatron", megatron.defaults(typed, result.values, fields, base), fields)
    theirs = llamafactory.defaults(typed, result.values, fields, is_llamafactorys)
    _fill(result, "LLaMA-Factory", theirs, fields)
    return result


def _merged(config: dict[str, Any], flags: dict[str, Any], faults: Faults) -> dict[str, _Said]:
    """Every key that stands, under our name if it has one, in the order in which they came."""
    said: dict[str, _Said] = {}
    for key, value in config.items():
        if (name := KEYS.get(key, key)) in said:
            faults.append(f"{said[name].key} is given twice, once as {key}. Keep one.")
        said[name] = _Said(key, value, True)
    for rivals in _RIVALS:
        if any(flags.get(key) for key in rivals):
            said = {name: entry for name, entry in said.items() if name not in rivals}
    for key, value in flags.items():
        said.pop(name := KEYS.get(key, key), None)
        said[name] = _Said(key, value, False)
    return said


def _in_our_keys(
    said: dict[str, _Said], fields: Fields, result: Translation, faults: Faults
) -> dict[str, _Said]:
    ours: dict[str, _Said] = {}
    others = {name: entry.value for name, entry in said.items()}
    for name, (key, value, in_config) in said.items():
        try:
            meaning = _meaning(name, GivenKey(key, value, others, fields), fields)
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
            ours[field] = _Said(key, meant, in_config)
    return ours


def _meaning(name: str, given: GivenKey, fields: Fields) -> Meaning:
    rule = rule_for(name, fields)
    if not rule and name == given.key and name not in fields:
        raise InputError(_unknown(name, fields))
    if given.value is None:
        return {name: None} if name in fields else {}
    meaning = rule(given) if rule else {name: given.value}
    if isinstance(meaning, str) or meaning.keys() <= fields.keys():
        return meaning
    return "this command has no use for it"


def _fill(
    result: Translation, tool: str, defaults: Iterable[tuple[str, Any]], fields: Fields
) -> None:
    taken = result.values.keys() | result.rejected
    filled = {name: value for name, value in defaults if name in fields and name not in taken}
    if filled:
        shown = ", ".join(f"{name} = {json.dumps(value)}" for name, value in filled.items())
        logger.info(f"These are {tool}'s arguments, so its defaults apply: {shown}.")
    result.values |= filled


def _unknown(key: str, fields: Fields) -> str:
    names = [*fields, *(name for name in KEYS | RULES | megatron.rules(fields) if "*" not in name)]
    # One quoted word may hold both a flag and its token.
    key = key[: found.end() if (found := TOKEN_KEY.search(key)) else 80]
    near = difflib.get_close_matches(key, names, n=1, cutoff=0.7)
    near = near or [name for name in fields if key and name.startswith(key)]
    near = near or difflib.get_close_matches(key, fields, n=1, cutoff=0.5)
    way_out = f"Did you mean {near[0]}?" if near else "--help lists the keys."
    return f"Unknown key {key!r:.80}. {way_out}"
