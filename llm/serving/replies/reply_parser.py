"""Splits a reply into reasoning, text and tool calls, as it is generated."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from llm.serving.replies.call_reader import NAME_KEY, read_calls
from llm.serving.replies.reply_format import HARMONY_CALL, ReplyFormat
from llm.serving.replies.tools import Tool, ToolCall

# `start` is where a message begins, and its first characters will show which part it is.
Part = Literal["start", "reasoning", "text", "calls"]

_HARMONY_HEADER = re.compile(r"(?:<\|channel\|>\w+ )?to=functions\.([\w.-]+).{0,80}?<\|message\|>")
# Llama 3 often writes this before a call, although its template does not.
_PYTHON_TAG = "<|python_tag|>"


@dataclass
class ReplyParts:
    reasoning: str = ""
    text: str = ""
    calls: list[ToolCall] = field(default_factory=list)

    def add(self, new: "ReplyParts") -> None:
        self.reasoning += new.reasoning
        self.text += new.text
        self.calls += new.calls


class ReplyParser:
    """Gives the same parts however the reply is cut into pieces.

    Text that may be the start of a tag is held back. Calls are read when the reply ends, so that
    one that is cut off or malformed can still be returned as text.
    """

    def __init__(self, form: ReplyFormat, tools: Sequence[Tool], prompt_end: str) -> None:
        """Without `tools`, a call is left in the text. The prompt may have opened the reasoning."""
        self._form, self._tools = form, tools
        self._syntax = form.calls if tools else None
        self._part: Part = "reasoning" if form.reasoning.opens(prompt_end) else "start"
        self._buffer = ""
        # Whitespace is dropped next to a tag, and kept everywhere else.
        self._follows_tag = self._part == "reasoning"
        self._gap = ""

    def feed(self, text: str, is_last: bool = False) -> ReplyParts:
        """The parts that are new, and certain by now."""
        new, self._buffer = ReplyParts(), self._buffer + text
        while self._advance(new, is_last):
            pass
        return new

    def _advance(self, new: ReplyParts, is_last: bool) -> bool:
        """Consumes the buffer up to the next part. False if that has not come yet."""
        if self._part == "start":
            return self._choose_part(is_last)
        if self._part == "calls":
            return is_last and self._read_calls(new)
        if self._follows_tag:
            self._buffer = self._buffer.lstrip()
        text, endings = self._buffer, self._endings()
        found = [(text.index(tag), -len(tag), tag) for tag in endings if tag in text]
        end, _, tag = min(found, default=(len(text), 0, ""))
        if not is_last and (held := _partial_tag_start(text, endings)) <= end:
            end, tag = held, ""
        certain = text[:end] if is_last and not tag else text[:end].rstrip()
        self._write(new, certain)
        if not tag:
            self._buffer = text[len(certain) :]
            return False
        self._part, self._follows_tag, self._gap = endings[tag], True, text[len(certain) : end]
        self._buffer = text[end if self._part == "calls" else end + len(tag) :]
        return True

    def _write(self, new: ReplyParts, text: str) -> None:
        self._follows_tag &= not text
        if self._part == "reasoning":
            new.reasoning += text
        else:
            new.text += text

    def _endings(self) -> dict[str, Part]:
        """The tags that end the current part, and the part that follows each."""
        form = self._form
        if self._part == "reasoning":
            return {form.reasoning.closing.strip(): "start"}
        endings: dict[str, Part] = dict.fromkeys((form.next_message, form.text_closing), "start")
        if self._syntax and self._syntax.tag:
            endings[self._syntax.tag] = "calls"
        return {tag: part for tag, part in endings.items() if tag}

    def _openings(self) -> dict[str, Part]:
        """The ways to start a message. A longer one comes before any that it starts with."""
        form, syntax = self._form, self._syntax
        openings: dict[str, Part] = {form.reasoning.opening.strip(): "reasoning"}
        openings |= {opening.strip(): "text" for opening in form.text_openings}
        if syntax and not syntax.tag:
            starts = [NAME_KEY.sub("{", syntax.opening).strip(), _PYTHON_TAG]
            starts += [HARMONY_CALL] if form.is_harmony else []
            openings |= dict.fromkeys(starts, "calls")
        return openings

    def _choose_part(self, is_last: bool) -> bool:
        text, self._part = self._buffer.lstrip(), "text"
        for opening, part in self._openings().items():
            if text and text.startswith(opening):
                self._part = part
                if part != "calls":
                    self._buffer, self._follows_tag = text[len(opening) :], True
                break
            if opening.startswith(text) and not is_last:
                self._part = "start"
                return False
        return True

    def _read_calls(self, new: ReplyParts) -> bool:
        assert self._syntax
        syntax, text = self._syntax, self._buffer.lstrip().removeprefix(_PYTHON_TAG)
        if self._form.is_harmony and (header := _HARMONY_HEADER.match(text)):
            text = syntax.opening + header[1] + syntax.before_arguments + text[header.end() :]
        calls, rest = read_calls(text, syntax, self._tools)
        self._part = "text"
        if calls:
            new.calls += calls
            self._buffer, self._follows_tag = rest, True
        else:  # it only looked like a call
            skipped = len(syntax.tag or "")
            self._write(new, self._gap + self._buffer[:skipped] if skipped else "")
            self._buffer = self._buffer[skipped:]
        return True


def _partial_tag_start(text: str, tags: Iterable[str]) -> int:
    """Where the text ends with the start of a tag, or else its length."""
    partial = (size for tag in tags for size in range(len(tag)) if text.endswith(tag[:size]))
    return len(text) - max(partial, default=0)
