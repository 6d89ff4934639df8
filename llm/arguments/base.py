"""How a field is declared, and the checks that every argument class gets from that."""

import copy
import dataclasses
import functools
import json
import logging
import operator
import sys
import typing
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import Field
from typing import Any, Self

from llm.arguments import limits
from llm.arguments.limits import LimitError
from llm.arguments.parsing import values
from llm.arguments.parsing.credentials import is_hub_token
from llm.errors import Faults, InputError

logger = logging.getLogger(__name__)

_BOUNDS = {
    "at_least": operator.ge,
    "above": operator.gt,
    "at_most": operator.le,
    "below": operator.lt,
}


@dataclasses.dataclass(frozen=True)
class FieldRules:
    """What `option` declares about a field, besides its help and its choices."""

    bounds: Mapping[str, float] = dataclasses.field(default_factory=dict)
    secret: bool = False
    verbatim: bool = False
    check: Callable[[Any], object] | None = None
    parse: Callable[[Any], Any] | None = None
    # Whether `same_as` copied it from another class.
    is_copy: bool = False


# These are not in a field's metadata, because HfArgumentParser passes all of that to argparse.
_RULES: dict[Field[Any], FieldRules] = {}


def option(
    default: Any,
    help: str,
    choices: Sequence[str] = (),
    *,
    secret: bool = False,
    verbatim: bool = False,
    check: Callable[[Any], object] | None = None,
    parse: Callable[[Any], Any] | None = None,
    **bounds: float,
) -> Any:
    """Declares a field, with its default, its text for `--help`, and the values that it takes.

    `bounds` may be at_least, above, at_most and below. For a list they apply to each item.
    A `secret` value is never shown. The text of a `verbatim` list is never split at commas.
    `check` is any further rule for a value. It raises a LimitError that states the rule.
    `parse` reads a value in place of the conversion to the field's type, and may raise the same.
    """
    metadata = {"help": help, "choices": choices} if choices else {"help": help}
    field = dataclasses.field(default=default, metadata=metadata, repr=not secret)
    _RULES[field] = FieldRules(bounds, secret, verbatim, check, parse)
    return field


def same_as(cls: type, name: str) -> Any:
    """Declares a field with the same default, help and bounds as a field of another class."""
    original = declared_fields(cls)[name]
    field: Any = dataclasses.field(
        default=original.default, metadata=original.metadata, repr=original.repr
    )
    _RULES[field] = dataclasses.replace(rules_of(original), is_copy=True)
    return field


def rules_of(field: Field[Any]) -> FieldRules:
    return _RULES.get(field, FieldRules())


def is_option(field: Field[Any]) -> bool:
    """False for a plain dataclass field, such as one that a user's subclass adds."""
    return field in _RULES


def default_of(field: Field[Any]) -> Any:
    """`dataclasses.MISSING` for a required field."""
    factory = field.default_factory
    return field.default if factory is dataclasses.MISSING else factory()


def _declared_fields(cls: type) -> dict[str, Field[Any]]:
    """A dataclass's fields by name, with their types resolved.

    Where a subclass only gives one of our fields another default, this is still our field, so
    its checks apply, and the new default counts as a value that the user set.
    """
    fields: dict[str, Field[Any]] = {}
    for owner in reversed(cls.__mro__):
        for field in dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else []:
            if field.init and not (field.name in fields and is_option(fields[field.name])):
                fields[field.name] = field
    if as_text := [field for field in fields.values() if isinstance(field.type, str)]:
        hints = typing.get_type_hints(cls)  # the module has `from __future__ import annotations`
        for field in as_text:
            field.type = hints[field.name]
    return fields


declared_fields: Callable[[type], dict[str, Field[Any]]] = functools.cache(_declared_fields)


@dataclasses.dataclass(kw_only=True)
class Arguments:
    """Checks its fields when it is built, and reports every fault in one InputError."""

    def __new__(cls, *positional: Any, **given: Any) -> Self:
        self, fields = super().__new__(cls), declared_fields(cls)
        caller = sys._getframe(1).f_globals.get("__name__")
        if caller == "transformers.hf_argparser" and given.keys() >= fields.keys():
            # It passes every field. For a flag that was not typed, it passes the default itself.
            given = {
                name: given[name] for name in fields if given[name] is not fields[name].default
            }
        vars(self)["_given"] = {name for name, value in given.items() if value is not None}
        vars(self)["_from_config"] = frozenset()
        return self

    def __post_init__(self) -> None:
        faults = Faults()
        for field in filter(is_option, declared_fields(type(self)).values()):
            try:
                setattr(self, field.name, validate_value(field, getattr(self, field.name)))
            except InputError as error:
                faults += error.faults
                setattr(self, field.name, field.default)
        with faults.gather():
            faults += self._resolve()
        faults.raise_any()

    def is_set(self, name: str) -> bool:
        """Whether the user gave this field, even at its default, or another field changed it."""
        return self.was_given(name) or self.is_non_default(name)

    def was_given(self, name: str) -> bool:
        """Whether the user gave this field. It is false if another field only implied it."""
        return name in vars(self)["_given"]

    def mark_from_config(self, names: Iterable[str]) -> None:
        """Records which fields a config file gave, as opposed to flags."""
        vars(self)["_from_config"] = frozenset(names)

    def flag_overrides(self, name: str, other: str) -> bool:
        """Whether a flag gave the field `name`, and the config file gave `other`."""
        from_config = vars(self)["_from_config"]
        return self.was_given(name) and name not in from_config and other in from_config

    def is_non_default(self, name: str) -> bool:
        return bool(getattr(self, name) != self._default(name))

    def without(self, *names: str) -> Self:
        """A copy in which these fields were never given."""
        changed = copy.copy(self)
        vars(changed).update({name: self._default(name) for name in names})
        vars(changed)["_given"] = vars(self)["_given"] - set(names)
        return changed

    def to_dict(self) -> dict[str, Any]:
        """Every field's value, with secrets masked."""
        record = dataclasses.asdict(self)
        for name, field in declared_fields(type(self)).items():
            if rules_of(field).secret and record[name] is not None:
                record[name] = "***"
            elif not is_option(field):  # a user's own field may hold a Path or an Enum
                record[name] = json.loads(json.dumps(record[name], default=str))
        return record

    def unused(self) -> Iterator[tuple[str, str]]:
        """Yields each field that is set but has no effect in this combination, with the reason."""
        return iter(())

    def _default(self, name: str) -> Any:
        return default_of(declared_fields(type(self))[name])

    def _resolve(self) -> Iterator[str]:
        """Fills in the fields that others imply, and yields a message for each broken rule.

        Its last check may raise an InputError instead.
        """
        return iter(())


class UnusedReasons(dict[str, str]):
    """Maps fields to the reason why they would have no effect. The last reason given counts."""

    def unless(self, applies: object, reason: str, *names: str) -> None:
        """Gives these fields the reason, unless `applies` is true."""
        if not applies:
            self.update(dict.fromkeys(names, reason))

    def of(self, args: Arguments) -> Iterator[tuple[str, str]]:
        """The entries for the fields of `args` that are not at their defaults."""
        return ((name, reason) for name, reason in self.items() if args.is_non_default(name))


def validate_value(field: Field[Any], value: Any) -> Any:
    """Returns `value` in the field's type, or raises an InputError that names the rule."""
    if value is None:
        return default_of(field)
    subject = field.name if rules_of(field).secret else values.quoted(field.name, value)
    if rules_of(field).verbatim and isinstance(value, str) and not values.is_array(value):
        value = [value]
    try:
        limits.check_depth(value)
        parse = rules_of(field).parse
        value = parse(value) if parse else values.convert(value, field.type)
        for item in value if isinstance(value, list) else [value]:
            _check_item(field, item)
    except ValueError as error:
        raise InputError(f"{subject}: {values.broken_rule(error, field.type)}.") from None
    return value


def _check_item(field: Field[Any], item: Any) -> None:
    if (choices := field.metadata.get("choices")) and item not in choices:
        raise LimitError(f"must be one of {', '.join(map(str, choices))}")
    if not is_option(field):
        return
    rules = rules_of(field)
    for rule, bound in rules.bounds.items():
        if not _BOUNDS[rule](item, bound):
            raise LimitError(f"must be {rule.replace('_', ' ')} {bound:,}")
    if rules.check:
        rules.check(item)
    if isinstance(item, int | float):
        values.check_size(item)
    elif isinstance(item, str) and is_hub_token(item) and not rules.secret:
        raise LimitError("looks like an access token. Give it as hub_token, or in HF_TOKEN")


def warn_unused(unused: Iterable[tuple[str, str]]) -> None:
    """Names, in one warning, every field that was set and has no effect."""
    by_reason = defaultdict(list)
    for name, reason in dict(unused).items():
        by_reason[reason].append(name)
    if by_reason:
        groups = [f"{', '.join(names)} ({reason})" for reason, names in by_reason.items()]
        logger.warning("These arguments do not apply here: %s.", "; ".join(groups))
