"""Writes a reply as the model writes it at inference, and checks that none of it is lost.

A template is made to build prompts, and often renders a finished reply differently from how the
model wrote it: without its reasoning, or without the tag that the prompt ended with.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from llm.data.chat.reasoning import SplitReply, split_reasoning
from llm.data.chat.templates import SAMPLE_QUESTION, ChatTemplate, ReplyFrame, sample_reply
from llm.data.formats.rows import RowError
from llm.data.schemas.messages import Message
from llm.data.schemas.transforms import THINKING_SWITCH

# Whitespace, punctuation and their escapes, which a template may change without losing text.
_NOT_TEXT = re.compile(r"\\+[nrtbf]|[\W_]")


class ReplyWriter:
    """Errors call the template `name`. With `may_spell_stops`, a reply may hold end tokens."""

    def __init__(self, template: ChatTemplate, name: str, may_spell_stops: bool) -> None:
        self.template, self.name = template, name
        stops = {template.end_of_reply, template.end_of_call, template.tokenizer.eos_token_id}
        spellings = template.tokenizer.convert_ids_to_tokens([t for t in stops if t is not None])
        self._stops: list[str] = [] if may_spell_stops else spellings
        self._last_frame: tuple[dict[str, Any], ReplyFrame] = {}, template.reply_frame()
        self._sample_losses: dict[tuple[Any, ...], str | None] = {}

    def from_template(
        self, prompt: str, messages: list[Message], variables: dict[str, Any]
    ) -> str | None:
        """The last message as the template writes it after `prompt`, if that is all of it."""
        reply, tags = messages[-1], self.template.tags
        split = split_reasoning(reply, self.template.own_tags)
        if split.reasoning and tags.closes(prompt):
            raise self._error(
                "its reasoning", f"Set {THINKING_SWITCH} to true, or to false to leave it out"
            )
        text = self.template.render(messages, variables, ask=False)
        if not text.startswith(prompt):
            return None
        written = text[len(prompt) :]
        if tags.opens(prompt) and (
            tags.closing.strip() not in written or written.lstrip().startswith(tags.opening.strip())
        ):
            return None
        return None if self._lost_part(written, reply, split, variables) else written

    def assembled(self, prompt: str, reply: Message, variables: dict[str, Any]) -> str:
        """The reply built from its parts. Raises `RowError` if the template cannot hold one."""
        template = self.template
        split = split_reasoning(reply, template.own_tags)
        frame = self._frame(variables)
        if "tool_calls" in reply:
            body = self._text_and_calls(frame.head, split, reply["tool_calls"], variables)
        else:
            body = split.answer + frame.after
        if split.reasoning:
            written = self._reasoning(prompt, split) + body
        else:
            # A prompt that opens no reasoning, as after a tool's result, needs none closed.
            is_usual = (
                template.tags.opens(prompt) or template.tags.closing.strip() not in frame.before
            )
            written = (frame.before if is_usual else "") + body
        if lost := _first_missing(self._until_stop(written), reply, split):
            raise RowError(f"{lost} holds a token at which the model stops. Remove that token")
        return written

    def _frame(self, variables: dict[str, Any]) -> ReplyFrame:
        """Most rows have the same variables, so the last frame is kept."""
        if self._last_frame[0] != variables:
            self._last_frame = variables, self.template.reply_frame(**variables)
        return self._last_frame[1]

    def _text_and_calls(
        self, head: str, split: SplitReply, calls: list[Any], variables: dict[str, Any]
    ) -> str:
        """What the template writes for them, from where a plain answer would start."""
        reply = {"role": "assistant", "content": split.answer, "tool_calls": calls}
        text = self.template.render([SAMPLE_QUESTION, reply], variables, ask=False)
        head = head if text.startswith(head) else head.rstrip()
        if not text.startswith(head):  # its calls are messages of their own
            lost = self._lost_in_sample((bool(split.answer), False, len(calls)), variables)
            raise self._error(lost or ("its reasoning" if split.reasoning else "its tool call"))
        if lost := self._lost_part(
            text[len(head) :], reply, SplitReply("", split.answer), variables
        ):
            raise self._error(lost)
        return text[len(head) :]

    def _reasoning(self, prompt: str, split: SplitReply) -> str:
        template, tags = self.template, self.template.tags
        closing = template.reasoning_end or tags.closing
        if tags.closing.strip() not in closing:  # its reasoning is a message of its own
            raise self._error("its reasoning")
        block = tags.opening + split.reasoning + closing
        if split.block.lstrip().startswith(tags.opening.strip()) and not template.reasoning_field:
            block = split.block.lstrip()
        if not tags.opens(prompt):
            return block
        return block.removeprefix(tags.opening.strip()).lstrip("\n")

    def _lost_part(
        self, written: str, reply: Message, split: SplitReply, variables: dict[str, Any]
    ) -> str | None:
        """Names a part of the reply that is not in `written`, before the model would stop."""
        calls = len(reply.get("tool_calls", ()))
        if calls or split.reasoning:
            # A short part may occur by chance, so a made-up reply of the same kind is tried too.
            kind = (bool(split.answer.strip()), bool(split.reasoning), calls)
            if lost := self._lost_in_sample(kind, variables):
                return lost
        return _first_missing(self._until_stop(written), reply, split)

    def _lost_in_sample(
        self, kind: tuple[bool, bool, int], variables: dict[str, Any]
    ) -> str | None:
        key = (*kind, repr({name: value for name, value in variables.items() if "think" in name}))
        if key not in self._sample_losses:
            reply, self._sample_losses[key] = sample_reply(*kind), None
            with suppress(RowError):
                text = self.template.render([SAMPLE_QUESTION, reply], variables, ask=False)
                # A template may write its end token between two calls, where the model would stop.
                calls = reply.get("tool_calls")
                start = text.find(calls[0]["function"]["name"]) if calls else -1
                if start >= 0:
                    text = text[:start] + self._until_stop(text[start:])
                self._sample_losses[key] = _first_missing(text, reply, split_reasoning(reply))
        return self._sample_losses[key]

    def _until_stop(self, written: str) -> str:
        for stop in self._stops:
            written = written.partition(stop)[0]
        return written

    def _error(self, part: str, advice: str = "Remove that part, or set chat_template") -> RowError:
        return RowError(f"{self.name} leaves out {part}. {advice}")


def _first_missing(written: str, reply: Message, split: SplitReply) -> str | None:
    calls = reply.get("tool_calls", ())
    parts = [
        ("its reasoning", split.reasoning),
        ("the text beside its tool call" if calls else "its reply's text", split.answer),
    ]
    for number, call in enumerate(calls, 1):
        label = f"tool call {number} of {len(calls)} in one turn" if calls[1:] else "its tool call"
        function = call["function"]
        parts += [(label, text) for text in _texts_in([function["name"], function["arguments"]])]
    # Equal calls must each be there.
    seen: Counter[str] = Counter()
    for label, text in parts:
        seen[text := text.strip()] += 1
        if (
            text
            and written.count(text) < seen[text]
            and not _is_rewritten(text, written, seen[text])
        ):
            return label
    return None


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def _is_rewritten(text: str, written: str, count: int) -> bool:
    """Whether the text is there but for its escapes, whitespace or case."""
    written = _NOT_TEXT.sub("", written).casefold()
    spellings = (text, json.dumps(text, ensure_ascii=False), json.dumps(text), repr(text))
    return any(written.count(_NOT_TEXT.sub("", each).casefold()) >= count for each in spellings)
