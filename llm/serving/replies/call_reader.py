"""Reads the tool calls in a reply, by the syntax that its chat template showed."""

import ast
import functools
import json
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from llm.arguments.limits import load_json
from llm.serving.replies.reply_format import CallEnding, CallSyntax, PairSyntax
from llm.serving.replies.tools import Tool, ToolCall

_NAME = re.compile(r"\s*([\w.:/-]+)")
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_QUOTED = r'"(?:[^"\\]|\\.)*+"' + r"|'(?:[^'\\]|\\.)*+'"
# Many templates put the name in a JSON object too, whose keys a model may write in any order.
NAME_KEY = re.compile(r'\{\s*"name":\s*"$')
_ARGUMENT_KEYS = ("arguments", "parameters")


def read_calls(text: str, syntax: CallSyntax, tools: Sequence[Tool]) -> tuple[list[ToolCall], str]:
    """The well-formed calls that the text starts with, and the text after them.

    Whitespace may differ from the template's, since a model's often does.
    """
    reader, calls, rest = _Reader(text, syntax, tools), list[ToolCall](), text
    with suppress(ValueError):
        reader.expect(reader.without_name_key(syntax.opening))
        has_more = True
        while has_more:
            call, ending = reader.call()
            start = reader.position
            is_closed = reader.take(ending.last)
            rest, reader.position = text[reader.position :], start
            next_call = ending.next_call and reader.without_name_key(ending.next_call)
            has_more = next_call is not None and reader.take(next_call)
            # A JSON object shows that it is complete, even if the closing tag is missing.
            if is_closed or has_more or syntax.pairs is None:
                calls.append(call)
            else:
                return calls, text[reader.call_start :] if calls else text
    return calls, rest


class _Reader:
    """Each method reads on from `position`, and raises ValueError if the text does not fit."""

    def __init__(self, text: str, syntax: CallSyntax, tools: Sequence[Tool]) -> None:
        self.text, self.syntax, self.position, self.call_start = text, syntax, 0, 0
        self.tools = {tool.name: tool for tool in tools}
        self.is_one_object = syntax.pairs is None and bool(NAME_KEY.search(syntax.opening))

    def without_name_key(self, literal: str) -> str:
        return NAME_KEY.sub("", literal) if self.is_one_object else literal

    def take(self, literal: str) -> bool:
        if found := _with_any_spacing(literal).match(self.text, self.position):
            self.position = found.end()
        return bool(found)

    def expect(self, literal: str) -> None:
        if not self.take(literal):
            raise ValueError(literal)

    def call(self) -> tuple[ToolCall, CallEnding]:
        syntax, self.call_start = self.syntax, self.position
        if self.is_one_object:
            return self._call_object()
        name = self._match(_NAME)[1]
        if syntax.between_names is not None:
            self.expect(syntax.between_names)
            self.expect(name)
        if syntax.pairs is None:
            self.expect(syntax.before_arguments)
            return ToolCall(name, _as_object(self._literal())), syntax.ending
        return self._call_with_pairs(name, syntax.pairs)

    def _call_object(self) -> tuple[ToolCall, CallEnding]:
        call, ending = _as_object(self._literal()), self.syntax.ending
        arguments = next((call[key] for key in _ARGUMENT_KEYS if key in call), None)
        if arguments is None and call.keys() == {"name"} and self.syntax.tag:
            arguments = {}
        if not isinstance(call.get("name"), str):
            raise ValueError(call)
        arguments = load_json(arguments) if isinstance(arguments, str) else arguments
        after = CallEnding(ending.last[1:], ending.next_call and ending.next_call[1:])  # past `}`
        return ToolCall(call["name"], _as_object(arguments)), after

    def _call_with_pairs(self, name: str, pairs: PairSyntax) -> tuple[ToolCall, CallEnding]:
        tool, arguments = self.tools.get(name, Tool(name, {})), dict[str, Any]()
        before_key = self.syntax.before_arguments
        while key := self._key(before_key, pairs):
            arguments[key], before_key = self._value(tool, key, pairs), pairs.next_key
        return ToolCall(name, arguments), self.syntax.ending if arguments else pairs.no_arguments

    def _key(self, before_key: str, pairs: PairSyntax) -> str | None:
        """None after the last argument."""
        after = "|".join(
            _with_any_spacing(each).pattern for each in (pairs.before_string, pairs.before_other)
        )
        key = rf"{_with_any_spacing(before_key).pattern}\s*([^\n<>(){{}}]{{1,200}}?)(?={after})"
        with suppress(ValueError):
            return self._match(re.compile(key))[1]
        return None

    def _value(self, tool: Tool, key: str, pairs: PairSyntax) -> Any:
        if pairs.has_literals:
            self.expect(pairs.before_other)
            return self._literal(pairs.after_string)
        is_string = self.take(pairs.before_string)
        if not is_string:
            self.expect(pairs.before_other)
        # Only the template's own line breaks are removed, because code has meaningful indents.
        opening, closing = pairs.before_string, pairs.after_string
        end = self.text.index(closing.strip(), self.position)
        text = self.text[self.position : end].removeprefix(opening[len(opening.rstrip()) :])
        text = text.removesuffix(closing[: -len(closing.lstrip())])
        self.position = end + len(closing.strip())
        if is_string and pairs.before_string != pairs.before_other:
            return text
        # Nothing shows whether 123 is a number or a string, so the schema decides.
        with suppress(ValueError):
            value, length = read_literal(text, 0)
            if not text[length:].strip() and tool.takes_literal(key, value):
                return value
        return text

    def _literal(self, quote: str = '"') -> Any:
        value, self.position = read_literal(self.text, self.position, quote)
        return value

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str]:
        if not (found := pattern.match(self.text, self.position)):
            raise ValueError(pattern)
        self.position = found.end()
        return found


def read_literal(text: str, position: int, quote: str = '"') -> tuple[Any, int]:
    """A value in JSON's, Python's or Gemma's spelling, and where it ends.

    Gemma's keys have no quotation marks, and its strings stand unescaped between `quote` tags.
    """
    tagged = f"{re.escape(quote)}(?P<tagged>.*?){re.escape(quote)}" if quote[1:] else "(?!)"
    token = re.compile(
        rf"\s*(?:{tagged}|(?P<quoted>{_QUOTED})|(?P<word>[\w.+$-]+)|(?P<mark>[][{{}},:]))",
        re.DOTALL,
    )
    pieces: list[str] = []
    depth = 0
    while found := token.match(text, position):
        kind, position = found.lastgroup or "", found.end()
        piece = found[kind]
        if kind == "word":
            is_key = depth and text.startswith(":", position)
            pieces.append(json.dumps(piece) if is_key else _CONSTANTS.get(piece, piece))
        elif kind == "mark":
            pieces.append(piece)
            depth += (piece in "[{") - (piece in "]}")
        else:
            pieces.append(json.dumps(piece if kind == "tagged" else _unquoted(piece)))
        if depth <= 0:
            break
    value = load_json(" ".join(pieces))
    json.dumps(value, allow_nan=False)  # a client could not parse NaN or an infinite number
    return value, position


def _unquoted(string: str) -> str:
    if string.startswith('"'):
        with suppress(ValueError):
            return json.loads(string, strict=False)
    try:
        with warnings.catch_warnings(action="ignore"):  # about an escape such as \d
            return ast.literal_eval(string.replace("\n", r"\n").replace("\r", r"\r"))
    except SyntaxError:
        raise ValueError(string) from None


def _as_object(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(value)
    return value


@functools.lru_cache(256)
def _with_any_spacing(literal: str) -> re.Pattern[str]:
    return re.compile("".join(rf"\s*{re.escape(each)}" for each in re.findall(r"\w+|\S", literal)))
