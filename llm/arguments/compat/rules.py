"""The kinds of row in a translation table."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from llm.arguments.launch import LAUNCH_FIELDS, world_size
from llm.arguments.parsing import values
from llm.errors import InputError


@dataclass(frozen=True)
class GivenKey:
    """A key in another tool's spelling, with all that its meaning may depend on."""

    key: str
    value: Any
    # Every key that was given, unchecked.
    others: Mapping[str, Any]
    # The command's own.
    fields: Collection[str]

    def read(self, kind: Any) -> Any:
        try:
            return values.convert(self.value, kind)
        except ValueError as error:
            raise self.fault(f"{values.broken_rule(error, kind)}.") from None

    @property
    def is_distributed(self) -> bool:
        counts = (self.others.get(key) for key in (*LAUNCH_FIELDS, "world_size"))
        return world_size() > 1 or any(count and not reads_as(count, 1) for count in counts)

    def fault(self, why: str) -> InputError:
        return InputError(f"{values.quoted(self.key, self.value)}: {why}")


# Our keys and values that say the same, or else the reason why the key does not apply.
Meaning = Mapping[str, Any] | str
Rule = Callable[[GivenKey], Meaning]


def reads_as(value: Any, wanted: Any) -> bool:
    """Whether a value, which may still be text, is the wanted one."""
    try:
        return value is not None and values.convert(value, type(wanted)) == wanted
    except ValueError:
        return False


def for_keys(keys: str, rule: Rule) -> dict[str, Rule]:
    """One rule for several keys. A `*` in one stands for any text."""
    return dict.fromkeys(keys.split(), rule)


def switch(**ours: Any) -> Rule:
    """A key that, when true, stands for these keys of ours."""
    return lambda given: ours if given.read(bool) else {}


def always_on(given: GivenKey) -> Meaning:
    """A switch for what every run does anyway."""
    return {}


def no_effect(reason: str, off: Any = False) -> Rule:
    """A key that changes nothing that is learned. Unless it is off, the warning names it."""
    return lambda given: {} if _is_off(given, off) else reason


def unsupported(feature: str, way_out: str = "Remove the key", off: Any = False) -> Rule:
    """A key that changes the result in a way that we cannot. Unless it is off, it is refused."""

    def rule(given: GivenKey) -> Meaning:
        if not _is_off(given, off):
            raise given.fault(f"this version has no {feature}. {way_out}.")
        return {}

    return rule


def choice(
    meanings: Mapping[str, Meaning], unsupported_values: Mapping[str, str] | None = None
) -> Rule:
    """A key whose words each have a meaning, or name a feature that is `unsupported_values`."""

    def rule(given: GivenKey) -> Meaning:
        word, choices = str(given.value).lower(), ", ".join(meanings)
        if unsupported_values and word in unsupported_values:
            raise given.fault(f"this version has no {unsupported_values[word]}. It has: {choices}.")
        if word not in meanings:
            raise given.fault(f"must be one of {choices}.")
        return meanings[word]

    return rule


def _is_off(given: GivenKey, off: Any) -> bool:
    is_zero = off is False and reads_as(given.value, 0.0)
    return is_zero or given.value in ("", []) or reads_as(given.value, off)
