"""JSON Lines, JSON arrays and indented objects, each row parsed on its own."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self, TextIO

from llm.arguments.limits import MAX_DEPTH
from llm.data.formats import rows
from llm.data.formats.rows import Row, RowError, RowTooLargeError
from llm.errors import InputError

_BLOCK = 2**16
_SPACE = re.compile(r"[\s\ufeff]*")
_SCANNER = json.JSONDecoder(parse_int=str, parse_float=str)  # it only finds where a value ends


class Number(float):
    """A decimal that remembers its spelling, so that the answer 1.50 is not learned as 1.5."""

    text: str

    def __new__(cls, text: str) -> Self:
        self = super().__new__(cls, text)
        self.text = text
        return self


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise RowError(f"it has the key {key!r:.40} twice. Keep one")
    return found


# NaN is how pandas writes a missing value.
_PARSER = json.JSONDecoder(
    object_pairs_hook=_object,
    parse_float=Number,
    parse_constant=lambda word: None if word == "NaN" else Number(word),
)


def record_of(content: str | dict[str, Any] | RowError) -> Any:
    """A row's values, whichever format it came from. A bad row raises its error."""
    if isinstance(content, RowError):
        raise content
    return parse_json(content) if isinstance(content, str) else content


def parse_json(text: str) -> Any:
    rows.check_decoded(text)
    try:
        value = _PARSER.decode(text)
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
        is_note = text.startswith(("#", "//", "/*", "```"))
        problem = "it is a comment or a code fence. Remove it" if is_note else problem
        raise RowError(f"not valid JSON: {problem}") from None
    except RecursionError:
        raise RowError(rows.TOO_DEEP) from None
    except RowError:
        raise
    except ValueError:
        raise RowError("it has a number with thousands of digits. Write it as text") from None
    if text.count("[") + text.count("{") > MAX_DEPTH:
        rows.check_depth(value)
    return value


def json_rows(path: Path, text: TextIO, start: str) -> Iterator[Row]:
    if start.startswith("[") or _spans_lines(start):
        yield from _Values(path, text).rows()
        return
    for number, line in enumerate(rows.bounded_lines(text), 1):
        if isinstance(line, RowTooLargeError):
            yield Row(number, line)
        elif line := line.strip():
            yield Row(number, line.removesuffix(",") or line)


def _spans_lines(start: str) -> bool:
    if re.match(r"\{\s*\n\s*\"", start):
        return True
    try:
        return "\n" in start[: _SCANNER.raw_decode(start)[1]]
    except (ValueError, RecursionError):
        return False


class _Values:
    """Walks arrays, or objects that follow each other, holding about one row at a time."""

    def __init__(self, path: Path, text: TextIO) -> None:
        self.path, self.text = path, text
        self.buffer, self.at, self.line, self.item = "", 0, 1, 0

    def rows(self) -> Iterator[Row]:
        while mark := self._peek():
            if mark != "[":
                yield self._value()
                continue
            self.at += 1
            while (mark := self._peek()) != "]":
                if not mark:
                    raise self._broken("the file ends inside its array, so it was cut short")
                yield self._value()
                if (mark := self._peek()) == ",":
                    self.at += 1
                elif mark not in ("]", ""):
                    raise self._broken("not valid JSON: a comma is missing between two rows")
            self.at += 1

    def _read_more(self) -> bool:
        rest = self.buffer[self.at :]
        more = self.text.read(max(_BLOCK, len(rest)))
        self.buffer, self.at = rest + more, 0
        return bool(more)

    def _move(self, end: int) -> None:
        self.line += self.buffer.count("\n", self.at, end)
        self.at = end

    def _peek(self) -> str:
        while True:
            space = _SPACE.match(self.buffer, self.at)
            self._move(space.end() if space else self.at)
            if self.at < len(self.buffer) or not self._read_more():
                return self.buffer[self.at : self.at + 1]

    def _value(self) -> Row:
        end = self._end_of_value()
        self.item += 1
        text = self.buffer[self.at : end]
        row = Row(
            self.line, text if len(text) <= rows.MAX_CHARACTERS else RowTooLargeError(), self.item
        )
        self._move(end)
        return row

    def _end_of_value(self) -> int:
        while True:
            try:
                return _SCANNER.raw_decode(self.buffer, self.at)[1]
            except RecursionError:
                raise self._broken(rows.TOO_DEEP) from None
            except json.JSONDecodeError as error:
                message, offset = error.msg.removesuffix(" at"), error.pos - self.at
                is_near_end = len(self.buffer) - error.pos < 16  # the longest escape or word
                may_go_on = is_near_end or message.startswith("Unterminated string")
            if may_go_on and len(self.buffer) - self.at > rows.MAX_CHARACTERS:
                raise self._broken(str(RowTooLargeError()))
            if not (may_go_on and self._read_more()):
                is_text = rows.is_decoded(self.buffer[self.at : self.at + offset])
                self._move(self.at + offset)
                raise self._broken(f"not valid JSON: {message}" if is_text else rows.SET_ENCODING)

    def _broken(self, cause: str) -> InputError:
        return InputError(
            f"{self.path}, line {self.line}: {cause}. This cannot be skipped, since the next "
            "row's start is unknown. Fix the file."
        )
