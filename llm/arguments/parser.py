"""Turns `CONFIG --key value ...` into argument dataclasses."""

import dataclasses
import difflib
import typing
from collections.abc import Sequence
from dataclasses import Field
from typing import Any

from llm.arguments.base import Arguments, checked
from llm.arguments.files import read_config
from llm.arguments.spellings import our_key, our_value
from llm.arguments.values import without_none
from llm.errors import Faults

Fields = dict[str, Field[Any]]

# Keys that say the same thing in different ways. A flag for one overrides them all in a config.
_RIVALS = ({"dataset_name_or_path", "task_name_or_path", "dataset"}, {"val_size", "eval_dataset"})


def parse(
    classes: Sequence[type[Arguments]], argv: Sequence[str], faults: Faults
) -> tuple[list[Any], set[str]]:
    """Returns an instance of each class, and the keys whose values had to be left out.

    Faults go to `faults`, so that a command can add its own before it reports them. A class
    whose fields contradict each other is returned as None.
    """
    fields = {field.name: field for cls in classes for field in dataclasses.fields(cls)}
    given: dict[str, Any] = {}
    config = argv[0] if argv and not argv[0].startswith("--") else None
    flags = _overrides(argv[1:] if config else argv, fields, faults)
    for key, value in read_config(config, flags.get("encoding")) if config else ():
        if our_key(key) in given:
            faults.append(f"{our_key(key)} is given twice in {config}. Keep one.")
        given[our_key(key)] = value
    for rivals in _RIVALS:
        if any(flags.get(key) for key in rivals):
            given = {key: value for key, value in given.items() if key not in rivals}
    given |= flags

    accepted = {}
    for key, value in given.items():
        if key not in fields:
            faults.append(_unknown(key, fields))
        elif (value := our_value(key, value)) is not None:
            with faults.gather():
                accepted[key] = checked(fields[key], value)

    instances: list[Any] = [None] * len(classes)
    for index, cls in enumerate(classes):
        names = {field.name for field in dataclasses.fields(cls)}
        with faults.gather():
            instances[index] = cls(**{key: accepted[key] for key in names & accepted.keys()})
    return instances, {key for key in given.keys() - accepted.keys() if given[key] is not None}


def _overrides(argv: Sequence[str], fields: Fields, faults: Faults) -> dict[str, Any]:
    flags: list[tuple[str, list[str]]] = []
    for word in argv:
        if word.startswith("--"):
            key, equals, value = word[2:].partition("=")
            flags.append((our_key(key), [value] if equals else []))
        elif flags:
            flags[-1][1].append(word)
        else:
            faults.append(f"Unexpected {word!r}. Give one config file, then --key value pairs.")

    given: dict[str, Any] = {}
    for key, words in flags:
        kind = without_none(fields[key].type) if key in fields else None
        negated = fields.get(key.removeprefix("no_"))
        if kind is None and negated and without_none(negated.type) is bool and not words:
            given[negated.name] = False
        elif not words and (kind is bool or key == "resume_from_checkpoint"):
            given[key] = True
        elif len(words) == 1:
            given[key] = None if words == ["null"] else words[0]
        elif kind is None or (words and typing.get_origin(kind) is list):
            given[key] = words
        else:
            faults.append(f"--{key} takes one value, and got {len(words)}.")
    return given


def _unknown(key: str, fields: Fields) -> str:
    near = difflib.get_close_matches(key.lower(), fields, n=1, cutoff=0.7)
    near = near or [name for name in fields if key and name.startswith(key.lower())]
    near = near or difflib.get_close_matches(key.lower(), fields, n=1, cutoff=0.5)
    way_out = f"Did you mean {near[0]}?" if near else "--help lists the keys."
    return f"Unknown key {key!r:.80}. {way_out}"
