"""Finds out how a model writes its reasoning and its tool calls, from its chat template.

Every family has its own syntax, and few tokenizers declare it. But a template renders earlier
replies in the syntax that the model was trained on. So we render replies made of placeholders,
and keep the text between them.
"""

import itertools
import re
from dataclasses import dataclass
from typing import Any

from llm.data.chat.reasoning import ReasoningTags
from llm.data.chat.templates import PLACEHOLDER, SAMPLE_QUESTION, ChatTemplate, stop_tokens
from llm.data.formats.rows import RowError
from llm.data.schemas.transforms import THINKING_SWITCH

_NAME, _NEXT_NAME, _KEY, _NEXT_KEY = "qzname", "qzother", "qzkeya", "qzkeyb"
_STRING, _NUMBER, _THOUGHT = "QzValue", 7391846, "QzThought"
_TAG = r"<[^<>]*>|\[/?[A-Z_]+\]"
_JSON_ARGUMENTS = re.compile(rf'\{{\s*"{_KEY}":\s*"{_STRING}"\s*\}}')
# gpt-oss names a tool after the channel, although its template names it before.
HARMONY_CALL, _HARMONY_TEXT = "<|channel|>commentary to=", "<|channel|>commentary<|message|>"


@dataclass(frozen=True)
class CallEnding:
    """The text after a call: up to the next call's name, or to the end of the reply."""

    last: str
    # None if the template has room for only one call.
    next_call: str | None


@dataclass(frozen=True)
class PairSyntax:
    """Arguments that are not one JSON object, but `key=value` or `<key>value</key>` pairs."""

    next_key: str
    # From a key to its value. They differ if the syntax marks strings.
    before_string: str
    before_other: str
    after_string: str
    after_other: str
    # Whether values are literals as in Python, with `after_string` as the quotation mark.
    has_literals: bool
    sorts_keys: bool
    # What follows the name in a call without arguments.
    no_arguments: CallEnding


@dataclass(frozen=True)
class CallSyntax:
    """A call is `opening`, the name, `before_arguments`, the arguments, and an `ending`."""

    opening: str
    # In a template that writes the name twice, the text between the two.
    between_names: str | None
    before_arguments: str
    # None if the arguments are one JSON object.
    pairs: PairSyntax | None
    ending: CallEnding

    @property
    def tag(self) -> str | None:
        """The tag that announces calls anywhere in a text. Without one, they start a message."""
        found = re.match(_TAG, self.opening)
        return found[0] if found else None


@dataclass(frozen=True)
class ReplyFormat:
    reasoning: ReasoningTags
    # None if the template cannot write tool calls.
    calls: CallSyntax | None
    # These are for a reply that is a series of messages, as gpt-oss's is: the text between two
    # messages, the ways to start a message to the user, and the text that ends the last one.
    next_message: str = ""
    text_openings: tuple[str, ...] = ()
    text_closing: str = ""

    @property
    def is_harmony(self) -> bool:
        return _HARMONY_TEXT in self.text_openings


def reply_format(tokenizer: Any) -> ReplyFormat:
    if not tokenizer.chat_template:
        return ReplyFormat(ChatTemplate(tokenizer).tags, None)
    probe = _Probe(tokenizer)
    template, gap = probe.template, probe.template.reasoning_end
    if not gap or template.tags.closing.strip() in gap:
        return ReplyFormat(template.tags, probe.call_syntax(template.tags.closing.strip()))

    opening, closing = probe.written(PLACEHOLDER).split(PLACEHOLDER)
    next_message = gap.removesuffix(opening)
    thinking = probe.written(PLACEHOLDER, reasoning_content=_THOUGHT).partition(_THOUGHT)[0]
    openings = [opening]
    before_call, found, _ = probe.written(PLACEHOLDER, {}).partition(PLACEHOLDER)
    if found and before_call not in (opening, thinking):
        openings.append(before_call)
    if "<|channel|>" in opening:
        openings.append(_HARMONY_TEXT)
    tags = ReasoningTags(thinking, next_message)
    calls = probe.call_syntax(next_message)
    return ReplyFormat(tags, calls, next_message, tuple(openings), closing)


class _Probe:
    def __init__(self, tokenizer: Any) -> None:
        self.template = ChatTemplate(tokenizer)
        self._stops = tokenizer.convert_ids_to_tokens(stop_tokens(tokenizer))

    def written(self, text: str, *arguments: dict[str, Any], **fields: Any) -> str:
        """What a model would write for this reply, which has a call for each of `arguments`."""
        reply = {"role": "assistant", "content": text, **fields}
        for number, (name, each) in enumerate(zip((_NAME, _NEXT_NAME), arguments, strict=False)):
            call = {"id": f"call0000{number}", "function": {"name": name, "arguments": each}}
            reply.setdefault("tool_calls", []).append({"type": "function", **call})
        try:
            prompt, whole = (
                self.template.render(chat, {THINKING_SWITCH: True}, ask=len(chat) == 1)
                for chat in ([SAMPLE_QUESTION], [SAMPLE_QUESTION, reply])
            )
        except RowError:
            return ""
        prompt, whole = (each.rpartition(SAMPLE_QUESTION["content"])[2] for each in (prompt, whole))
        written = whole[len(_common_start(prompt, whole)) :]
        for stop in self._stops:
            written = written.partition(stop)[0]
        return written

    def call_syntax(self, reasoning_end: str) -> CallSyntax | None:
        string = {_KEY: _STRING}
        text = self.written("", string)
        if not re.search(f"{_NAME}.*{_KEY}.*{_STRING}", text, re.DOTALL):
            return None
        opening, *between_names, call = text.split(_NAME)
        opening = opening.rpartition(reasoning_end)[2]  # some write empty reasoning first
        opening = opening.lstrip() if re.match(rf"\s*({_TAG})", opening) else opening
        twice = between_names[0] if between_names else None
        if found := _JSON_ARGUMENTS.search(call):
            ending = self._ending(string, found[0])
            return CallSyntax(opening, twice, call[: found.start()], None, ending)

        number = {_KEY: _NUMBER}
        before_string = _between(call, _KEY, _STRING)
        before_other = _between(self.written("", number), _KEY, str(_NUMBER))
        next_key = _between(self.written("", number | {_NEXT_KEY: 0}), str(_NUMBER), _NEXT_KEY)
        quote = before_string.removeprefix(before_other)
        has_literals = bool(quote) and call.partition(_STRING)[2].startswith(quote)
        closing = "" if has_literals else _common_start(next_key, call.partition(_STRING)[2])
        swapped = self.written("", {_NEXT_KEY: 0} | number)
        pairs = PairSyntax(
            next_key=next_key.removeprefix(closing),
            before_string=before_string,
            before_other=before_other,
            after_string=quote if has_literals else closing,
            after_other=closing,
            has_literals=has_literals,
            sorts_keys=swapped.find(_KEY) < swapped.find(_NEXT_KEY),
            no_arguments=self._ending({}, _NAME),
        )
        ending = self._ending(number, f"{_NUMBER}{closing}")
        return CallSyntax(opening, twice, call.partition(_KEY)[0], pairs, ending)

    def _ending(self, arguments: dict[str, Any], after: str) -> CallEnding:
        first, has_second, _ = self.written("", arguments, {}).partition(_NEXT_NAME)
        last = self.written("", arguments).rpartition(after)[2].rstrip()
        return CallEnding(last, first.rpartition(after)[2] if has_second else None)


def _between(text: str, first: str, second: str) -> str:
    return text.partition(first)[2].partition(second)[0]


def _common_start(first: str, second: str) -> str:
    """Their common prefix, without a part of a tag."""
    pieces = (re.findall(f"{_TAG}|.", text, re.DOTALL) for text in (first, second))
    same = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(*pieces, strict=False))
    return "".join(piece for piece, _ in same)
