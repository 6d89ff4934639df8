"""How a field is declared, and the checks that every argument class gets from that."""

import copy
import dataclasses
import logging
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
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


def option(
    default: Any,
    help: str,
    choices: Sequence[str] = (),
    *,
    secret: bool = False,
    verbatim: bool = False,
    check: Callable[[Any], None] | None = None,
    **bounds: float,
) -> Any:
    """Declares a field, with its default, its text for `--help`, and the values that it takes.

    `bounds` may be at_least, above, at_most and below. For a list they apply to each item.
    A `secret` value is never shown. The text of a `verbatim` list is never split at commas.
    `check` is any further rule for a value. It raises a LimitError that states the rule.
    """
    kinds = {"secret": secret, "verbatim": verbatim, "check": check}
    metadata = {"help": help, "choices": choices, "bounds": bounds, **kinds}
    return dataclasses.field(default=default, metadata=metadata, repr=not secret)


def same_as(cls: type, name: str) -> Any:
    """Declares a field with the same default, help and bounds as a field of another class."""
    field = next(field for field in dataclasses.fields(cls) if field.name == name)
    metadata = {**field.metadata, "same_as": True}
    return dataclasses.field(default=field.default, metadata=metadata, repr=field.repr)


@dataclasses.dataclass(kw_only=True)
class Arguments:
    """Checks its fields when it is built, and reports every fault in one InputError."""

    def __new__(cls, **given: Any) -> Self:
        self = super().__new__(cls)
        vars(self)["_given"] = {name for name, value in given.items() if value is not None}
        return self

    def __post_init__(self) -> None:
        faults = Faults()
        for field in dataclasses.fields(self):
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

    def is_non_default(self, name: str) -> bool:
        return bool(getattr(self, name) != getattr(type(self), name))

    def without(self, *names: str) -> Self:
        """A copy in which these fields were never given."""
        changed = copy.copy(self)
        vars(changed).update({name: getattr(type(self), name) for name in names})
        vars(changed)["_given"] = vars(self)["_given"] - set(names)
        return changed

    def to_dict(self) -> dict[str, Any]:
        """Every field's value, with secrets masked."""
        record = dataclasses.asdict(self)
        for field in dataclasses.fields(self):
            if field.metadata.get("secret") and record[field.name] is not None:
                record[field.name] = "***"
        return record

    def unused(self) -> Iterator[tuple[str, str]]:
        """Yields each field that is set but has no effect in this combination, with the reason."""
        return iter(())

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
        return field.default
    is_secret = field.metadata.get("secret")
    subject = field.name if is_secret else values.quoted(field.name, value)
    if field.metadata.get("verbatim") and isinstance(value, str) and not values.is_array(value):
        value = [value]
    try:
        limits.check_depth(value)
        value = values.convert(value, field.type)
        for item in value if isinstance(value, list) else [value]:
            _check_item(field, item)
    except ValueError as error:
        raise InputError(f"{subject}: {values.broken_rule(error, field.type)}.") from None
    return value


def _check_item(field: Field[Any], item: Any) -> None:
    if (choices := field.metadata.get("choices")) and item not in choices:
        raise LimitError(f"must be one of {', '.join(choices)}")
    for rule, bound in field.metadata.get("bounds", {}).items():
        if not _BOUNDS[rule](item, bound):
            raise LimitError(f"must be {rule.replace('_', ' ')} {bound:,}")
    if check := field.metadata.get("check"):
        check(item)
    if isinstance(item, int | float):
        values.check_size(item)
    elif isinstance(item, str) and is_hub_token(item) and not field.metadata.get("secret"):
        raise LimitError("looks like an access token. Give it as hub_token, or in HF_TOKEN")


def warn_unused(unused: Iterable[tuple[str, str]]) -> None:
    """Names, in one warning, every field that was set and has no effect."""
    by_reason = defaultdict(list)
    for name, reason in dict(unused).items():
        by_reason[reason].append(name)
    if by_reason:
        groups = [f"{', '.join(names)} ({reason})" for reason, names in by_reason.items()]
        logger.warning("These arguments do not apply here: %s.", "; ".join(groups))
