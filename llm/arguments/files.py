"""Reads a config: JSON or YAML into its keys and values, and a file of flags into words."""

import codecs
import json
import re
import shlex
from collections import Counter
from typing import Any

from llm.arguments.paths import SHIPPED, locate, shipped_configs
from llm.errors import InputError

_OWN_ENCODING = re.compile(rb"""(?:\bencoding["']?\s*:|--encoding=?)\s*["']?([\w-]+)""", re.I)
_QUOTE_OR_COMMENT = re.compile(r"""("(?:\\.|[^"\\])*"|'[^']*')|(?<!\S)#.*""")


def read_config(name: str, encoding: str | None = None) -> list[tuple[str, Any]]:
    """Returns the pairs in the file's order, so that a repeated key can be told."""
    text = read_text(name, encoding)
    read = _yaml_pairs if name.lower().endswith((".yaml", ".yml")) else _json_pairs
    try:
        pairs = read(name, text)
    except RecursionError:
        pairs = None
    if pairs is None:
        raise InputError(f'The config {name} must hold keys and values: {{"key": value, ...}}.')
    return pairs


def read_words(name: str, encoding: str | None = None) -> list[str]:
    """Splits as a shell does, with its quotes, comments and continued lines, but no variables."""
    text = _QUOTE_OR_COMMENT.sub(r"\1", read_text(name, encoding))
    try:
        return shlex.split(re.sub(r"\\\r?\n", " ", text))
    except ValueError as error:
        raise InputError(f"{name}: {str(error).lower()}. Quote its flags as in a shell.") from None


def encoding_fault(name: str) -> str | None:
    try:
        "".encode(codecs.lookup(name).name)
    except (LookupError, ValueError):
        return f"encoding = {name!r:.40}: must be a text encoding, such as gbk, big5 or cp1252."
    return None


def read_text(name: str, encoding: str | None = None) -> str:
    path = locate(name)
    if not path.exists():
        near = [config for config in shipped_configs() if config.endswith(name.lstrip("./"))]
        way_out = f"The shipped one is {near[0]}" if near else f"Shipped ones start with {SHIPPED}"
        raise InputError(f"There is no config file {name}. {way_out}")
    try:
        return _decode(path.read_bytes(), encoding)
    except OSError as error:
        raise InputError(f"Cannot read the config {name}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(
            f"{name} is not UTF-8 text. Set `encoding` to the file's own, such as gbk or cp1252, "
            "or save it as UTF-8."
        ) from None


def _decode(data: bytes, encoding: str | None) -> str:
    """As Unicode if it is; else in `encoding`, or in the one that the file itself names."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        named = _OWN_ENCODING.search(data)
        if not (encoding := encoding or (named[1].decode() if named else None)):
            raise
    if fault := encoding_fault(encoding):
        raise InputError(fault)
    return data.decode(encoding)


def _json_pairs(name: str, text: str) -> list[tuple[str, Any]] | None:
    objects: list[list[tuple[str, Any]]] = []

    def keep(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        objects.append(pairs)
        return dict(pairs)

    try:
        config = json.loads(text, object_pairs_hook=keep)
    except json.JSONDecodeError as error:
        place = f"{name}, line {error.lineno}, column {error.colno}"
        hint = "JSON allows no comments or trailing commas; a .yaml file does"
        raise InputError(f"{place}: not valid JSON: {error.msg}. ({hint}.)") from None
    for inner in objects[:-1]:
        _once_each(name, inner)
    return objects[-1] if isinstance(config, dict) else None


def _once_each(name: str, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise InputError(f"{key:.60} is given twice in one object of {name}. Keep one.")
    return dict(pairs)


def _yaml_pairs(name: str, text: str) -> list[tuple[str, Any]] | None:
    import yaml

    # Scalars stay text until a field's type reads them: YAML's own guesses make `no` false.
    def plain(node: yaml.Node) -> Any:
        if isinstance(node, yaml.SequenceNode):
            return [plain(item) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return _once_each(name, [(str(plain(key)), plain(item)) for key, item in node.value])
        return None if node.tag.endswith(":null") else node.value

    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError as error:
        # The error's own text quotes the line, which may hold a secret.
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        place = f"{name}, line {mark.line + 1}" if mark else name
        raise InputError(f"{place}: not valid YAML: {problem or 'a bad character'}.") from None
    if not isinstance(root, yaml.MappingNode):
        return None
    return [(str(plain(key)), plain(value)) for key, value in root.value]
