"""The building blocks of the translation tables: a rule for one key, and a tool."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from llm.arguments.launch import world_size
from llm.arguments.parsing import values
from llm.errors import InputError

Keys = Mapping[str, Any]
# Our keys and values that say the same, or else the reason why the key has no effect.
Meaning = Keys | str


@dataclass(frozen=True)
class GivenKey:
    """A key in another tool's spelling, with everything that its meaning may depend on."""

    key: str
    value: Any
    # Every key that was given, unchecked.
    others: Keys
    # The command's own keys, and its name.
    fields: Collection[str]
    command: str | None = None

    def read(self, kind: Any) -> Any:
        try:
            return values.convert(self.value, kind)
        except ValueError as error:
            raise self.fault(f"{values.broken_rule(error, kind)}.") from None

    def other(self, key: str, kind: Any, default: Any = None) -> Any:
        """Another key's value, or `default` if it is missing or invalid."""
        return read_or(self.others.get(key), kind, default)

    @property
    def is_distributed(self) -> bool:
        return bool(self.others.get("hostfile")) or processes(self.others) > 1

    def fault(self, why: str) -> InputError:
        return InputError(f"{values.quoted(self.key, self.value)}: {why}")


Rule = Callable[[GivenKey], Meaning]


class Config(NamedTuple):
    """What a tool's defaults may depend on."""

    # The keys as they were typed, and what they became.
    typed: Keys
    ours: Keys
    fields: Collection[str]
    command: str | None


Defaults = Callable[[Config], Iterable[tuple[str, Any]]]


@dataclass(frozen=True)
class Tool:
    """Another tool whose configs we read. `translation.TOOLS` lists them."""

    name: str
    # Whether a config is this tool's. It gets the keys of the config file (or of the flags, if
    # there is no file), the keys of the flags, and the command. One key borrowed as a flag must
    # not change what the rest of a config means.
    recognizes: Callable[[Collection[str], Collection[str], str | None], bool]
    # What its keys mean. In its own configs these come before every other meaning. Elsewhere they
    # apply only to keys that have no other meaning.
    rules: Mapping[str, Rule] = field(default_factory=dict)
    # Its defaults that differ from ours, in our keys. A key that the user gave always wins.
    defaults: Defaults = lambda config: ()
    # Edits its config before the rules run. It returns the keys that it removed, with the reasons.
    prepare: Callable[[dict[str, Any], dict[str, Any]], Mapping[str, str]] = lambda *keys: {}
    # What is different here, for `sculler translate`: each text, under our key that it concerns.
    differences: Mapping[str, str] = field(default_factory=dict)


def read_or(value: Any, kind: Any, default: Any = None) -> Any:
    try:
        return default if value is None else values.convert(value, kind)
    except ValueError:
        return default


def reads_as(value: Any, wanted: Any) -> bool:
    """Whether a value, which may still be text, is the wanted one."""
    return value is not None and read_or(value, type(wanted)) == wanted


def processes(keys: Keys) -> int:
    """The run's number of processes, as far as its keys and the launcher tell."""
    counts = (read_or(keys.get(key), int, 0) for key in ("world_size", "nproc_per_node"))
    return max(*counts, world_size())


def for_keys(keys: str, rule: Rule) -> dict[str, Rule]:
    """One rule for several keys. A `*` in a key stands for any text."""
    return dict.fromkeys(keys.split(), rule)


def renamed(name: str, **beside: Any) -> Rule:
    """A key that is one of ours under another name, and may turn on others."""
    return lambda given: {name: given.value, **beside}


def renamed_keys(**names: str) -> dict[str, Rule]:
    return {theirs: renamed(ours) for theirs, ours in names.items()}


def switch(**ours: Any) -> Rule:
    """A key that, when true, stands for these keys of ours."""
    return lambda given: ours if given.read(bool) else {}


def always_on(given: GivenKey) -> Meaning:
    """A switch for something that every run does anyway."""
    return {}


def read_by(owner: str) -> Rule:
    """A key that the rule for `owner`, or a default that goes with it, reads."""

    def rule(given: GivenKey) -> Meaning:
        value = given.others.get(owner)
        return {} if value and not reads_as(value, False) else f"{owner} is not set"

    return rule


def no_effect(reason: str, off: Any = False) -> Rule:
    """A key that changes nothing that is learned. Unless it is `off`, the warning names it."""
    return lambda given: {} if _is_off(given, off) else reason


def unsupported(feature: str, way_out: str = "Remove the key", off: Any = False) -> Rule:
    """A key that changes the result in a way that we cannot. Unless it is `off`, it is refused."""

    def rule(given: GivenKey) -> Meaning:
        if not _is_off(given, off):
            raise given.fault(f"this version has no {feature}. {way_out}.")
        return {}

    return rule


def unsupported_parallelism(feature: str) -> Rule:
    """The size of a kind of parallelism that we lack. A single process ignores every such size."""
    way_out = "Use sharding, tensor_parallel_degree or pipeline_parallel_degree"
    refused, ignored = unsupported(feature, way_out), no_effect("a single process")

    def rule(given: GivenKey) -> Meaning:
        if given.read(int) <= 1:
            return {}
        return refused(given) if given.is_distributed else ignored(given)

    return rule


def choice(
    meanings: Mapping[str, Meaning], unsupported_values: Mapping[str, str] | None = None
) -> Rule:
    """A key whose values each have a meaning, or name a feature that we lack. Case is ignored."""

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
    return is_zero or given.value in ("", [], {}) or reads_as(given.value, off)
