"""Reads the `json_schema` argument: an object, JSON text, or the path of a file."""

import re
from contextlib import suppress
from os import PathLike
from typing import Any

from llm.arguments.limits import LimitError, load_json
from llm.arguments.parsing.config_files import read_config
from llm.arguments.paths import resolve_path
from llm.errors import InputError, first_line

# The keywords whose value is a number or a bool. A YAML config hands those over as text.
_NOT_TEXT = re.compile(r"(min|max|exclusiveM)\w+|multipleOf|additionalProperties|uniqueItems")


def read_json_schema(value: Any) -> dict[str, Any]:
    """Returns the schema itself, so that a run's record has it even if its file changes."""
    from jsonschema import SchemaError
    from jsonschema.validators import validator_for

    if isinstance(value, str) and value.lstrip().startswith("{"):
        try:
            value = load_json(value)
        except ValueError as error:
            raise LimitError(f"is not valid JSON: {first_line(error)}") from None
    elif isinstance(value, str | PathLike):
        if not resolve_path(str(value)).is_file():
            raise LimitError("no such file. Give a JSON schema, or the path of its file")
        try:
            value = dict(read_config(str(value)))
        except InputError as error:
            raise LimitError(str(error).removesuffix(".")) from None
    if not isinstance(value, dict):
        raise LimitError("must be a JSON schema, or the path of its file")
    schema = _with_typed_keywords(value)
    try:
        validator_for(schema).check_schema(schema)
    except SchemaError as error:
        raise LimitError(
            f"is not a valid schema at {error.json_path}: {error.message:.200}"
        ) from None
    except (TypeError, AttributeError):
        raise LimitError("is not a valid schema: its $schema must be text") from None
    # An example such as {"name": "string"} is a valid schema too, but one that allows anything.
    if schema and not schema.keys() & {"type", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}:
        raise LimitError(
            'has no "type". An object\'s schema is {"type": "object", "properties": ...}'
        )
    return schema


def _with_typed_keywords(value: Any, key: str = "") -> Any:
    if key in ("const", "enum"):
        return value
    if isinstance(value, dict):
        return {name: _with_typed_keywords(item, str(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_typed_keywords(item) for item in value]
    if isinstance(value, str) and _NOT_TEXT.fullmatch(key):
        with suppress(ValueError):
            return load_json(value)
    return value
