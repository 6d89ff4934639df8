"""Renders a chat template, and finds out by trial how it writes and ends a reply.

Templates disagree about how a message must be spelt, and none declares it. So each is given a few
made-up messages, once, and the output shows what it reads.
"""

import functools
import inspect
import itertools
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from typing import Any

from llm.data.chat.reasoning import THINK, split_reasoning, tags_in
from llm.data.chat.template_defaults import thinking_switch_of, without_defaults
from llm.data.chat.tokenizer_records import saved_record
from llm.data.formats.rows import RowError
from llm.data.schemas.messages import Message
from llm.data.schemas.transforms import THINKING_SWITCH
from llm.errors import InputError, first_line

# Stands in for a message's content, to show what the template puts around it.
PLACEHOLDER = "QzSculler7Mark"
_THOUGHT, _VALUE, _QUESTION = "QzSculler7Thought", "QzSculler7Value", "QzSculler7Question"
SAMPLE_QUESTION: Message = {"role": "user", "content": _QUESTION}

# DeepSeek's templates write a call only if `content` is null, and transformers removes null values.
_RESTORE_NULL_CONTENT = (
    "{%- set restored = namespace(messages=[]) %}{%- for message in messages %}"
    '{%- set restored.messages = restored.messages + [dict({"content": none}, **message)] %}'
    "{%- endfor %}{%- set messages = restored.messages %}"
)
_REPLACED_END, _REPLACED_END_VERSION = "sculler_replaced_end", 1
_CLOCK = re.compile(r"""strftime_now\(\s*(['"])([^'"\\]*)\1\s*\)""")


def sample_reply(text: bool = True, reasoning: bool = False, calls: int = 0) -> Message:
    """A made-up reply with these parts, each of which can be found in a template's output."""
    reply: Message = {"role": "assistant", "content": PLACEHOLDER if text else ""}
    if reasoning:
        reply["reasoning_content"] = _THOUGHT
    for number in range(calls):
        function = {"name": f"sample{number}", "arguments": {"key": f"{_VALUE}{number}"}}
        call = {"id": f"call{number:05}", "type": "function", "function": function}
        reply.setdefault("tool_calls", []).append(call)
    return reply


@dataclass(frozen=True)
class ReplyFrame:
    """What a model writes around a plain answer."""

    # Between the prompt and the answer, such as empty reasoning.
    before: str
    after: str
    # The template's whole text up to the answer, in a conversation with `SAMPLE_QUESTION`.
    head: str


class ChatTemplate:
    """The tokenizer's template, with a fixed date so that a resumed run renders the same text."""

    def __init__(self, tokenizer: Any, day: str | None = None) -> None:
        self.tokenizer = tokenizer
        source = str(without_defaults(tokenizer.chat_template))
        self.day = (day or date.today().isoformat()) if "strftime_now" in source else None
        # A row's variables must never be taken as options of apply_chat_template.
        reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages"}
        self.names = set(re.findall(r"\w+", source)) - (reserved - {"tools", "documents"})
        self._switch = thinking_switch_of(source)
        if self._switch:
            self.names.add(THINKING_SWITCH)
        # The reasoning tags that the template mentions, and those that replies get.
        self.own_tags = tags_in(source)
        self.tags = self.own_tags or THINK
        self._texts: dict[bool, str] = {}

    def render(self, messages: list[Message], variables: dict[str, Any], ask: bool) -> str:
        """The conversation's text. With `ask`, it is the prompt for the next reply."""
        return self._apply(list(map(self._spelled, messages)), variables, ask)

    def reply_frame(self, /, **variables: Any) -> ReplyFrame:
        try:
            prompt = self.render([SAMPLE_QUESTION], variables, ask=True)
            text = self.render([SAMPLE_QUESTION, sample_reply()], variables, ask=False)
        except RowError as error:
            raise InputError(f"chat_template: a plain exchange fails, as {error}.") from None
        head, found, after = text.partition(PLACEHOLDER)
        if not found:
            raise InputError("chat_template leaves replies out. Give one that writes `messages`.")
        before = head.removeprefix(prompt) if head.startswith(prompt) else ""
        if self.tags.opens(prompt) and self.tags.closing.strip() not in before:
            closing = self.reasoning_end or self.tags.closing
            before = closing if prompt.endswith("\n") else closing.lstrip("\n")
        return ReplyFrame(before, after, head)

    @functools.cached_property
    def reasoning_field(self) -> str | None:
        """The key of a message from which it reads reasoning, if it has one."""
        for key in (k for k in ("reasoning_content", "thinking", "reasoning") if k in self.names):
            for calls in (0, 1):  # some write reasoning only before a tool call
                reply = sample_reply(not calls, calls=calls) | {key: _THOUGHT}
                if _THOUGHT in self._try([self._with_call_form(reply)]):
                    return key
        return None

    @functools.cached_property
    def reasoning_end(self) -> str | None:
        """What it writes between the reasoning and the answer, if it has a field for reasoning."""
        if not self.reasoning_field:
            return None
        text = self._try([sample_reply() | {self.reasoning_field: _THOUGHT}])
        return _between(text, _THOUGHT, PLACEHOLDER)

    @functools.cached_property
    def thinks_only_if_asked(self) -> bool:
        """Whether it has a switch for reasoning that is off by default."""
        if not self._switch:
            return False
        settings: list[dict[str, Any]] = [{}, {THINKING_SWITCH: False}, {THINKING_SWITCH: True}]
        default, off, on = (self.render([SAMPLE_QUESTION], each, ask=True) for each in settings)
        return default == off != on

    @functools.cached_property
    def end_of_reply(self) -> int | None:
        """The token with which the model ends an answer, if the template has one."""
        after, eos = self.reply_frame().after, self.tokenizer.eos_token_id
        following = self._text_before(sample_reply(), {"role": "user"})
        if not (closing := self._special_tokens(after)):
            return None if after.strip() else self._role_token(following)
        # Command R closes the text, and then the turn with its EOS.
        pair = "".join(self.tokenizer.convert_ids_to_tokens(closing[:2]))
        if closing[1:2] == [eos] and pair in following:
            return eos
        return next((token for token in closing if token not in self._inner_tokens), closing[0])

    @functools.cached_property
    def end_of_call(self) -> int | None:
        """The token with which the model ends its tool calls and waits for their results."""
        reply, usual = sample_reply(False, calls=1), self.end_of_reply
        _, found, after = self._try([self._with_call_form(reply)]).rpartition(f"{_VALUE}0")
        closing = self._special_tokens(after)
        if not found or usual is None or usual in closing:
            return usual
        if not self._special_tokens(self.reply_frame().after):
            following = self._text_before(reply, {"role": "tool", "tool_call_id": "call00000"})
            return self._role_token(following.removeprefix(after)) or usual
        last = closing[-1] if closing else usual
        is_last = after.rstrip().endswith(self.tokenizer.convert_ids_to_tokens(last))
        return last if is_last and last not in self._inner_tokens else usual

    @functools.cached_property
    def _inner_tokens(self) -> set[int]:
        """The special tokens between the parts of one reply. Stopping at one would cut it short."""
        calls = self._try([self._with_call_form(sample_reply(False, calls=2))])
        gaps = [self.reasoning_end, _between(calls, f"{_VALUE}0", f"{_VALUE}1")]
        return {token for gap in gaps if gap for token in self._special_tokens(gap)}

    def _role_token(self, following: str) -> int | None:
        """GLM has no end token, and stops at the one that names the next speaker."""
        asking = self.render([SAMPLE_QUESTION], {}, ask=True).rpartition(_QUESTION)[2]
        for token in self._special_tokens(following)[:1]:
            spelling = self.tokenizer.convert_ids_to_tokens(token)
            if following.lstrip().startswith(spelling) and spelling not in asking:
                return token
        return None

    def _text_before(self, reply: Message, speaker: Message) -> str:
        """What it writes from a reply's last word to the text of the next message."""
        text = self._try([self._with_call_form(reply), speaker | {"content": _THOUGHT}])
        return (
            _between(text, f"{_VALUE}0" if "tool_calls" in reply else PLACEHOLDER, _THOUGHT) or ""
        )

    def _special_tokens(self, text: str) -> list[int]:
        added = self.tokenizer.added_tokens_decoder
        tokens = self.tokenizer.encode(text, add_special_tokens=False)
        return [token for token in tokens if token in added and added[token].content.strip()]

    def _spelled(self, message: Message) -> Message:
        """A message with its reasoning and its tool calls as this template reads them."""
        if message["role"] != "assistant":
            return message
        reasoning, answer, block = split_reasoning(message, self.own_tags)
        if reasoning or answer != message["content"]:
            message = {key: value for key, value in message.items() if key != "reasoning_content"}
            if self.reasoning_field:
                message["content"] = answer
                message |= {self.reasoning_field: reasoning} if reasoning else {}
            elif "tool_calls" in message and self._call_form[1] is None:
                message["content"] = answer  # any text would hide the calls
            else:
                message["content"] = (block or (reasoning and reasoning.join(self.tags))) + answer
        return self._with_call_form(message)

    def _with_call_form(
        self, message: Message, form: tuple[bool, str | None] | None = None
    ) -> Message:
        if "tool_calls" not in message:
            return message
        as_json, no_text = form or self._call_form
        calls = message["tool_calls"]
        if as_json:
            calls = [call | {"function": _with_json_arguments(call["function"])} for call in calls]
        return message | {"content": message["content"] or no_text, "tool_calls": calls}

    @functools.cached_property
    def _call_form(self) -> tuple[bool, str | None]:
        """Whether a call's arguments must be JSON text, and the content that stands for no text."""
        for form in itertools.product((False, True), ("", None)):
            text = self._try([self._with_call_form(sample_reply(False, calls=1), form)])
            if _VALUE in text:
                return form
        return False, ""

    @functools.cached_property
    def _needs_parts(self) -> bool:
        """Some vision models' templates read only a list of parts, and skip a plain string."""
        for as_parts in (False, True):
            with suppress(RowError):
                question = _as_parts(SAMPLE_QUESTION) if as_parts else SAMPLE_QUESTION
                if _QUESTION in self._run([question], {}, ask=True):
                    return as_parts
        return False

    def _try(self, replies: list[Message]) -> str:
        """The text of `SAMPLE_QUESTION` and these messages, or nothing if they are refused."""
        with suppress(RowError):
            return self._apply([SAMPLE_QUESTION, *replies], {THINKING_SWITCH: True}, ask=False)
        return ""

    def _apply(self, messages: list[Message], variables: dict[str, Any], ask: bool) -> str:
        if self._switch and THINKING_SWITCH in variables:
            variables = {self._switch: variables[THINKING_SWITCH]} | variables
        messages = list(map(_as_parts, messages)) if self._needs_parts else messages
        return self._run(messages, variables, ask)

    def _run(self, messages: list[Message], variables: dict[str, Any], ask: bool) -> str:
        try:
            text = self._text(variables.get("tools"))
            if any(message["content"] is None for message in messages):
                text = _RESTORE_NULL_CONTENT + text
            return self.tokenizer.apply_chat_template(
                messages,
                chat_template=text,
                add_generation_prompt=ask,
                tokenize=False,
                return_dict=False,
                **{name: value for name, value in variables.items() if name in self.names},
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise RowError(f"the chat template refuses it: {first_line(error):.200}") from None

    def _text(self, tools: Any) -> str:
        if bool(tools) not in self._texts:
            text = self.tokenizer.get_chat_template(tools=tools or None)
            if self.day:
                day = date.fromisoformat(self.day)
                text = _CLOCK.sub(lambda call: repr(day.strftime(call[2])), text)
            self._texts[bool(tools)] = text
        return self._texts[bool(tools)]


def _between(text: str, first: str, second: str) -> str | None:
    gap, found, _ = text.partition(first)[2].partition(second)
    return gap if found else None


def _as_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"] or ""}]}


def _with_json_arguments(function: dict[str, Any]) -> dict[str, Any]:
    return function | {
        "arguments": json.dumps(function["arguments"], ensure_ascii=False, default=str)
    }


def stop_tokens(tokenizer: Any) -> list[int]:
    """The end of turn, any replacement, the tokenizer's EOS, and the end of a tool call."""
    end_of_call = ChatTemplate(tokenizer).end_of_call if tokenizer.chat_template else None
    replacement = (replaced_end(tokenizer) or ())[1:]
    tokens = dict.fromkeys(
        [_end_of_turn(tokenizer), *replacement, tokenizer.eos_token_id, end_of_call]
    )
    return [token for token in tokens if token is not None]


def replaced_end(tokenizer: Any) -> tuple[int, int] | None:
    """The end of turn and the token that the model was tuned to write in its place, if it was."""
    if not (saved := saved_record(tokenizer, _REPLACED_END, _REPLACED_END_VERSION)):
        return None
    written, learned = tokenizer.convert_tokens_to_ids([saved["written"], saved["learned"]])
    return (written, learned) if written == _end_of_turn(tokenizer) else None


def save_replaced_end(tokenizer: Any, tokens: tuple[int, int] | None) -> None:
    """Puts them in the tokenizer's config, which is saved with every result."""
    tokenizer.init_kwargs.pop(_REPLACED_END, None)
    if tokens:
        written, learned = tokenizer.convert_ids_to_tokens(list(tokens))
        saved = {"version": _REPLACED_END_VERSION, "written": written, "learned": learned}
        tokenizer.init_kwargs[_REPLACED_END] = saved


def _end_of_turn(tokenizer: Any) -> int | None:
    token = ChatTemplate(tokenizer).end_of_reply if tokenizer.chat_template else None
    return tokenizer.eos_token_id if token is None else token
