"""Turns a conversation into tokens, with loss on its replies and their end tokens."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from llm.arguments import DataArgument
from llm.data.records import Conversation, Message, RowError, is_supervised
from llm.data.templates import MARK, render, reply_frame
from llm.errors import InputError

Tokens = list[int]

_TOOL_KEYS = {"tools", "tool_calls"}


@dataclass
class Encoded:
    # Tokens, and which of them are supervised. Most rows give one such sequence.
    sequences: list[tuple[Tokens, list[bool]]] = field(default_factory=list)
    truncated: bool = False
    unread_keys: frozenset[str] = frozenset()


@dataclass
class _Turn:
    prompt: Tokens
    reply: Tokens
    # What the template writes after the end token. The model never has to produce it.
    tail: Tokens


class ChatEncoder:
    """Encodes by the chat template. Each reply follows the very tokens that inference builds."""

    def __init__(self, tokenizer: Any, args: DataArgument) -> None:
        self.tokenizer, self.args = tokenizer, args
        self.frame = reply_frame(tokenizer)
        self.names = {
            "role",
            "content",
            "weight",
            *re.findall(r"\w+", str(tokenizer.chat_template)),
        }
        self.fallbacks: set[str] = set()
        if self.frame.end_token is None:
            _require_eos(tokenizer)
            self.fallbacks.add("The chat template has no end token, so replies end with EOS.")

    def __call__(self, row: Conversation) -> Encoded:
        given = {
            key for part in (row.variables, *row.messages) for key in part if part[key] is not None
        }
        unread = frozenset(given - self.names)
        if any(
            part.get(key) for part in (row.variables, *row.messages) for key in unread & _TOOL_KEYS
        ):
            raise RowError(
                "it has tools or tool calls, which the chat template leaves out. Set "
                "chat_template to one that writes them"
            )
        return Encoded(*self._sequences(row), unread)

    def _sequences(self, row: Conversation) -> tuple[list[tuple[Tokens, list[bool]]], bool]:
        """The row's sequences, and whether it had to be shortened."""
        last_reply = max(i for i, message in enumerate(row.messages) if is_supervised(message))
        messages = row.messages[: last_reply + 1]
        turns = self._turns(messages, row.variables)
        if self._fits(turns):
            return _chain(turns, self.args.max_length), False

        # Keep the system text, and the most exchanges from the end that fit.
        starts = [i for i, message in enumerate(messages) if message["role"] == "user"] or [0]
        system = [message for message in messages[: starts[0]] if message["role"] != "assistant"]
        turns = []
        for start in reversed(starts[1:]):
            longer = self._turns(system + messages[start:], row.variables)
            if not self._fits(longer):
                break
            turns = longer
        if not turns:
            newest = system + messages[starts[-1] :] if starts[1:] else messages
            turns = self._cut(newest, row.variables)
        return _chain(turns, self.args.max_length), True

    def _fits(self, turns: list[_Turn]) -> bool:
        return all(len(turn.prompt) + len(turn.reply) <= self.args.max_length for turn in turns)

    def _encode(self, text: str) -> Tokens:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _turns(self, messages: list[Message], variables: dict[str, Any]) -> list[_Turn]:
        replies = [i for i, message in enumerate(messages) if is_supervised(message)]
        return [self._turn(messages[: i + 1], variables) for i in replies]

    def _turn(self, messages: list[Message], variables: dict[str, Any]) -> _Turn:
        prompt_text = render(self.tokenizer, messages[:-1], variables, ask=True)
        text = render(self.tokenizer, messages, variables, ask=False)
        if not text.startswith(prompt_text):
            text = prompt_text + self._spell_out(messages[-1])
        prompt, whole = self._encode(prompt_text), self._encode(text)
        # A token that spans the seam is one that inference can never produce.
        seamless = whole[: len(prompt)] == prompt
        reply = whole[len(prompt) :] if seamless else self._encode(text[len(prompt_text) :])
        if self.frame.end_token is None:
            return _Turn(prompt, [*reply, self.tokenizer.eos_token_id], [])
        end = len(reply)
        if self.frame.end_token in reply:
            end -= reply[::-1].index(self.frame.end_token)
        return _Turn(prompt, reply[:end], reply[end:])

    def _spell_out(self, reply: Message) -> str:
        """The reply's text, where the template rewrites the prompt once a reply follows it."""
        if reply.get("tool_calls") or reply.get("reasoning_content"):
            raise RowError(
                "the chat template writes its last prompt differently once the reply follows, so "
                "the reply's tool calls or reasoning cannot be placed. Set chat_template"
            )
        self.fallbacks.add(
            "The chat template rewrites the prompt once a reply follows. Such replies are "
            "appended, as they are, to the prompt that inference builds."
        )
        content, opened = reply["content"], self.frame.opened
        if opened and content.startswith(opened):
            content = content.removeprefix(opened).lstrip("\n")
        return self.frame.before + content + self.frame.after

    def _cut(self, messages: list[Message], variables: dict[str, Any]) -> list[_Turn]:
        """Shortens one exchange: the user's text to `src_length`, then replies on the right."""
        turns = self._turns(messages, variables)
        users = [i for i, message in enumerate(messages) if message["role"] == "user"]
        if users and (excess := len(turns[0].prompt) - self.args.src_length) > 0:
            # The user's text alone is cut, so that the template's tokens on both sides stay.
            marked = [*messages[: users[-1]], {**messages[users[-1]], "content": MARK}]
            closing = render(self.tokenizer, marked, variables, ask=True).partition(MARK)[2]
            asked = render(self.tokenizer, messages[: users[-1] + 1], variables, ask=True)
            end = len(self._encode(asked)) - len(self._encode(closing))
            text = len(self._encode(messages[users[-1]]["content"]))
            if excess >= text:
                # The system text alone fills src_length, so text and reply share what is left.
                room = self.args.max_length - (len(turns[0].prompt) - text)
                excess = max(text - max(room // 2, room - len(turns[0].reply)), 0)
            for turn in turns if excess < text else ():
                del turn.prompt[end - excess : end]
        for turn in turns:
            del turn.reply[max(self.args.max_length - len(turn.prompt), 0) :]
        return [turn for turn in turns if turn.reply]


class PlainEncoder:
    """Encodes without a template: each `src`, then its `tgt` and the end token."""

    def __init__(self, tokenizer: Any, args: DataArgument) -> None:
        _require_eos(tokenizer)
        self.tokenizer, self.args = tokenizer, args
        self.fallbacks: set[str] = set()
        # What the tokenizer puts in front of a text, such as BOS.
        bare, dressed = self._encode(MARK), tokenizer.encode(MARK)
        self.opening = dressed[: dressed.index(bare[0])]

    def __call__(self, row: Conversation) -> Encoded:
        if row.from_messages or row.variables or row.messages[0]["role"] == "system":
            raise InputError(
                "Rows with `messages`, `system`, `tools` or `context` need a chat template, and "
                "there is none. Set chat_template to a Jinja file or an instruct model's folder, "
                "or write the rows as `src` and `tgt`."
            )
        pieces = [self._encode(message["content"]) for message in row.messages]
        truncated = False
        turns: list[tuple[Tokens, Tokens]] = []
        room = self.args.max_length - len(self.opening)
        for source, target in reversed(list(zip(pieces[::2], pieces[1::2], strict=True))):
            # A source loses its start: its end is what the reply follows from.
            excess = max(len(self.opening) + len(source) - self.args.src_length, 0)
            source, target = source[excess:], [*target, self.tokenizer.eos_token_id]
            fits = len(source) + len(target) <= room
            truncated |= bool(excess) or not fits
            if fits or not turns:
                turns.insert(0, (source, target[: max(room - len(source), 0)]))
            if not fits:
                break
            room -= len(source) + len(target)

        tokens, supervised = list(self.opening), [False] * len(self.opening)
        for source, target in turns:
            tokens += source + target
            supervised += [False] * len(source) + [True] * len(target)
        return Encoded([(tokens, supervised)], truncated)

    def _encode(self, text: str) -> Tokens:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)


def _chain(turns: Sequence[_Turn], max_length: int) -> list[tuple[Tokens, list[bool]]]:
    """Joins turns into one sequence for as long as each prompt continues the turn before it.

    A template that rewrites history, as Qwen3's drops earlier reasoning, starts a new sequence.
    """
    sequences: list[tuple[Tokens, list[bool]]] = []
    done: Tokens = []
    for turn in turns:
        continues = done and turn.prompt[: len(done)] == done
        supervised = sequences.pop()[1][: len(done)] if continues else []
        supervised += [False] * (len(turn.prompt) - len(supervised)) + [True] * len(turn.reply)
        done = turn.prompt + turn.reply
        tail = turn.tail[: max_length - len(done)]
        sequences.append((done + tail, supervised + [False] * len(tail)))
    return sequences


def _require_eos(tokenizer: Any) -> None:
    if tokenizer.eos_token_id is None:
        raise InputError(
            "The tokenizer has no EOS token to end replies with. Set tokenizer_name_or_path, or "
            "a chat_template that ends each turn with a special token."
        )
