"""Turns `CONFIG --key value ...` into argument dataclasses."""

import dataclasses
import re
import typing
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from llm.arguments.base import Arguments, declared_fields, default_of, warn_unused
from llm.arguments.compat.translation import Fields, Translation, our_name, rule_for, translate
from llm.arguments.limits import MAX_KEYS
from llm.arguments.parsing.config_files import read_config, read_words
from llm.arguments.parsing.run_records import recorded_config
from llm.arguments.parsing.values import without_none
from llm.errors import Faults, InputError

Classes = Sequence[type]


@contextmanager
def parsing(
    classes: Classes, argv: Sequence[str], command: str | None = None
) -> Iterator[tuple[list[Any], Faults, set[str]]]:
    """Yields an instance of each class, the faults so far, and the keys with rejected values.

    The body adds the command's own faults, and on exit all are raised in one InputError. A class
    whose fields contradict each other is yielded as None.
    """
    faults = Faults()
    given = read(classes, argv, faults, command=command)
    yield build(classes, given, faults), faults, given.rejected
    faults.raise_any()
    warn_unused(given.ignored.items())


def read(
    classes: Classes,
    argv: Sequence[str],
    faults: Faults,
    *,
    config: Mapping[str, Any] | None = None,
    command: str | None = None,
) -> Translation:
    """The first half of `parsing`: reads the config and the flags, and translates their keys.

    `config` takes the place of a file. `command` is needed only where the classes do not tell it.
    """
    fields = fields_of(classes)
    from_file, flags = read_keys(argv, fields, faults)
    return translate(config or from_file, flags, fields, faults, command)


def fields_of(classes: Classes) -> Fields:
    return {name: field for cls in classes for name, field in declared_fields(cls).items()}


def read_keys(
    argv: Sequence[str], fields: Fields, faults: Faults
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keys and values of the config file and of the flags, as they were typed."""
    name = argv[0] if argv and not argv[0].startswith("--") else None
    flags = _flags(argv[1:] if name else argv, fields, faults)
    config: dict[str, Any] = {}
    if name and name.lower().endswith(".args"):
        config = _flags(read_words(name), fields, faults)
    elif name and (recorded := recorded_config(name, fields)) is not None:
        config = recorded
    elif name:
        for key, value in read_config(name):
            if _normalized(key, fields) in config:
                faults.append(f"{_normalized(key, fields)} is given twice in {name}. Keep one.")
            config[_normalized(key, fields)] = value
    if len(config) + len(flags) > MAX_KEYS:
        raise InputError(
            f"There are more than {MAX_KEYS:,} keys. Check that the file is a config, and not data."
        )
    return config, flags


def build(classes: Classes, given: Translation, faults: Faults) -> list[Any]:
    """The second half of `parsing`: an instance of each class, or None if it breaks a rule."""
    instances: list[Any] = [None] * len(classes)
    for index, cls in enumerate(classes):
        fields = declared_fields(cls)
        values = {name: given.values[name] for name in fields.keys() & given.values.keys()}
        needed = (f.name for f in dataclasses.fields(cls) if default_of(f) is dataclasses.MISSING)
        if missing := [name for name in needed if name in fields and name not in values]:
            faults += [_missing(name) for name in missing if name not in given.rejected]
            continue
        try:
            instances[index] = cls(**values)
        except InputError as error:
            faults += map(given.as_typed, error.faults)
        if isinstance(instances[index], Arguments):
            instances[index].mark_from_config(given.from_config)
    return instances


def required(rejected: Collection[str], args: Arguments | None, *names: str) -> Iterator[str]:
    """A fault for each of these keys that is missing, unless its value was rejected already."""
    for name in names if args else ():
        if not getattr(args, name) and name not in rejected:
            yield _missing(name)


def _missing(name: str) -> str:
    return f"{name} is required. Add it to the config, or pass --{name}."


def _normalized(key: str, fields: Fields) -> str:
    """Keys are matched without case, but a user's own field may have capitals."""
    return key if key in fields else re.sub(r"[\s-]", "_", key.strip().lower())


def _flags(argv: Sequence[str], fields: Fields, faults: Faults) -> dict[str, Any]:
    """Reads flags into keys and values. If a key is repeated, its last value counts."""
    given: dict[str, Any] = {}
    for key, words in _grouped(argv, fields, faults):
        kind, negated = _kind(key, fields), key.removeprefix("no_")
        value: Any
        if not words and kind is None and _kind(negated, fields) in (bool, Any):
            key, value = negated, False
        elif not words and (kind in (bool, Any) or key == "resume_from_checkpoint"):
            value = True
        elif len(words) == 1:
            value = None if words == ["null"] else words[0]
        elif kind is None or (
            words and (kind is Any or (typing.get_origin(kind) or kind) in (list, tuple))
        ):
            value = words
        else:
            faults.append(f"--{key} takes one value, and got {len(words)}.")
            continue
        given.pop(key, None)
        given[key] = value
    return given


def _grouped(argv: Sequence[str], fields: Fields, faults: Faults) -> list[tuple[str, list[str]]]:
    groups: list[tuple[str, list[str]]] = []
    has_dashes, strays = False, []
    for word in argv:
        has_dashes |= word.startswith("--")
        # LLaMA-Factory overrides a YAML file with `key=value`.
        if word.startswith("--") or (not has_dashes and re.match(r"[\w.]+=", word)):
            key, equals, value = word.removeprefix("--").partition("=")
            groups.append((_normalized(key, fields), [value] if equals else []))
        elif has_dashes:
            groups[-1][1].append(word)
        else:
            strays.append(word)
    if strays:  # only the first, and no value: `-hub_token TOKEN` ends up here
        word = strays[0].partition("=")[0]
        faults.append(f"Unexpected {word!r:.80}. Give one config file, then --key value pairs.")
    return groups


def _kind(key: str, fields: Fields) -> Any:
    """A key's type; Any where a translation rule reads it, and None if it is unknown."""
    if (name := our_name(key, fields)) in fields:
        return without_none(fields[name].type)
    return Any if name != key or rule_for(key, fields) else None
