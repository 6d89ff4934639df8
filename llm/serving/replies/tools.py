"""The tools of a request, and the calls that a reply makes to them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

Schema = dict[str, Any]

# The keywords that set no rule.
ANNOTATIONS = {"title", "description", "default", "examples", "$defs", "definitions", "$schema"}
_JSON_TYPES: dict[type, set[str]] = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Schema
    # Whether every rule of the schema must be enforced.
    is_strict: bool = False

    def properties(self, schema: Schema) -> dict[str, Schema]:
        """The keys of `parameters`, or of an object inside it, with their schemas."""
        declared = self.resolved(schema).get("properties", {})
        keys = [*declared, *self.required(schema)]
        return {key: self.resolved(declared.get(key, {})) for key in keys}

    def required(self, schema: Schema) -> list[str]:
        return self.resolved(schema).get("required", [])

    def resolved(self, schema: Schema | bool) -> Schema:
        """Follows a `$ref` to one of the tool's own definitions. Nothing is ever downloaded."""
        if not isinstance(schema, dict):
            return {}
        group, _, name = schema.get("$ref", "").removeprefix("#/").partition("/")
        target = self.definitions.get(group, {}).get(name)
        return target if isinstance(target, dict) else schema

    @property
    def definitions(self) -> Schema:
        groups = self.parameters.keys() & {"$defs", "definitions"}
        return {group: self.parameters[group] for group in groups}

    def alternatives(self, schema: Schema) -> list[Schema]:
        """The schemas of which a value must fit one, each with a single type if it has any."""
        found, waiting = [], [schema]
        while waiting:
            each = waiting.pop(0)
            if isinstance(each.get("type"), list):
                found += [each | {"type": name} for name in each["type"]]
            elif branches := each.get("anyOf") or each.get("oneOf"):
                # A definition may refer to itself, so its own branches are left whole.
                for branch in branches:
                    target = self.resolved(branch)
                    (waiting if target is branch else found).append(target)
            else:
                found.append(each)
        return found

    def takes_literal(self, key: str, value: Any) -> bool:
        """Whether an argument's bare text, which spells `value`, means that and not the text."""
        schemas = self.alternatives(self.properties(self.parameters).get(key, {}))
        if isinstance(value, str):
            return not any(is_plain_string(each) or is_anything(each) for each in schemas)
        allowed = set[str]().union(*map(named_types, schemas))
        return "string" not in allowed or bool(allowed & types(value))


def is_plain_string(schema: Schema) -> bool:
    """llguidance enforces other rules only on JSON, so under those a string is written as JSON."""
    has_rules = schema.keys() & {"pattern", "format", "allOf", "not"}
    return named_types(schema) == {"string"} and not has_rules


def is_anything(schema: Schema) -> bool:
    return schema.keys() <= ANNOTATIONS


def named_types(schema: Schema) -> set[str]:
    values = [schema["const"]] if "const" in schema else schema.get("enum", [])
    declared = schema.get("type", [])
    return {declared} if isinstance(declared, str) else set(declared).union(*map(types, values))


def types(value: Any) -> set[str]:
    """The JSON types that a value has."""
    return _JSON_TYPES[type(value)]
