"""Reads a config: JSON or YAML into its keys and values, and a file of flags into words."""

import functools
import json
import re
import shlex
from collections import Counter
from typing import Any

from llm.arguments.limits import MAX_CONFIG_SIZE, LimitError, check_depth, load_json, too_deep
from llm.arguments.paths import SHIPPED_PREFIX, resolve_path, shipped_configs
from llm.errors import InputError

_QUOTED = r"""\\.|"(?:\\.|[^"\\])*+"?|'[^']*'?"""
_QUOTE_OR_COMMENT = re.compile(rf"({_QUOTED})|(?<!\S)#.*")
_WORD = re.compile(rf"(?:{_QUOTED}|[^ \t\r\n])++", re.DOTALL)
# As on a command line. `shlex` takes quadratic time over a word.
_LONGEST_WORD = 2**17
_TOO_LARGE = f"must not have more than {MAX_CONFIG_SIZE:,} characters"


def read_config(name: str) -> list[tuple[str, Any]]:
    """Returns the pairs in the file's order, so that a repeated key can be detected."""
    read = _yaml_pairs if name.lower().endswith((".yaml", ".yml")) else _json_pairs
    try:
        pairs = read(name, read_text(name))
    except LimitError as error:
        raise InputError(f"The config {name} {error}.") from None
    if pairs is None:
        raise InputError(f'The config {name} must hold keys and values: {{"key": value, ...}}.')
    return pairs


def read_words(name: str) -> list[str]:
    """Splits as a shell does, with its quotes, comments and continued lines, but no variables."""
    text = _QUOTE_OR_COMMENT.sub(r"\1", read_text(name)).replace("\\\n", " ")
    if max(map(len, _WORD.findall(text)), default=0) > _LONGEST_WORD:
        raise InputError(
            f"{name} has a word of more than {_LONGEST_WORD:,} characters. Check its quotes, or "
            "use a JSON config."
        )
    try:
        return shlex.split(text)
    except ValueError as error:
        raise InputError(f"{name}: {str(error).lower()}. Quote its flags as in a shell.") from None


def read_text(name: str) -> str:
    """A config, a hostfile or a chat template. These are always UTF-8."""
    path = resolve_path(name)
    if not path.exists():
        near = [config for config in shipped_configs() if config.endswith(name.lstrip("./"))]
        way_out = (
            f"The shipped one is {near[0]}" if near else f"Shipped ones start with {SHIPPED_PREFIX}"
        )
        raise InputError(f"There is no config file {name}. {way_out}")
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CONFIG_SIZE + 1)
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(
            f"{name} is not UTF-8 text. Save it as UTF-8: `encoding` is only for data files."
        ) from None
    if len(text) > MAX_CONFIG_SIZE:
        raise InputError(f"{name} {_TOO_LARGE}. Check that it is the right file, and not data.")
    return text


def _json_pairs(name: str, text: str) -> list[tuple[str, Any]] | None:
    objects: list[list[tuple[str, Any]]] = []

    def keep(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        objects.append(pairs)
        return dict(pairs)

    try:
        config = load_json(text, object_pairs_hook=keep)
    except json.JSONDecodeError as error:
        place = f"{name}, line {error.lineno}, column {error.colno}"
        hint = "JSON allows no comments or trailing commas; a .yaml file does"
        raise InputError(f"{place}: not valid JSON: {error.msg}. ({hint}.)") from None
    for inner in objects[:-1]:
        _without_repeats(name, inner)
    return objects[-1] if isinstance(config, dict) else None


def _without_repeats(name: str, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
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
            return _without_repeats(
                name, [(str(plain(key)), plain(item)) for key, item in node.value]
            )
        return None if node.tag.endswith(":null") else node.value

    # An alias is the same node again, so a few lines can stand for billions of items.
    @functools.cache
    def size(node: yaml.Node) -> int:
        if isinstance(node, yaml.MappingNode):
            return 1 + sum(size(key) + size(item) for key, item in node.value)
        if isinstance(node, yaml.SequenceNode):
            return 1 + sum(map(size, node.value))
        return 1 + len(node.value)

    try:
        root = yaml.compose(text, yaml.SafeLoader)
        if not isinstance(root, yaml.MappingNode):
            return None
        if size(root) > MAX_CONFIG_SIZE:
            raise LimitError(f"{_TOO_LARGE} once its aliases are expanded")
        pairs = [(str(plain(key)), plain(value)) for key, value in root.value]
    except RecursionError:
        raise too_deep() from None
    except yaml.YAMLError as error:
        # The error's own text quotes the line, which may hold a secret.
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        place = f"{name}, line {mark.line + 1}" if mark else name
        raise InputError(f"{place}: not valid YAML: {problem or 'a bad character'}.") from None
    check_depth(dict(pairs))
    return pairs
