"""Turns rows into tokens without a chat template: plain `text`, and prompts with replies."""

import bisect
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llm.arguments import DataArgument
from llm.data.batching.layout import common_prefix_length
from llm.data.chat.control_tokens import ControlTokens, continuation, encode_escaped
from llm.data.chat.reasoning import THINK
from llm.data.formats.rows import RowError
from llm.data.lengths import LengthLimits
from llm.data.long_texts import (
    Encode,
    Tokens,
    encode_in_pieces,
    encode_texts,
    plain_encoder,
    special_tokens_around,
)
from llm.data.schemas.conversation import Conversation
from llm.data.schemas.messages import is_supervised
from llm.data.schemas.transforms import apply_prompt_settings
from llm.errors import InputError

_CACHED_PIECES = 256
SPELLS_CONTROL = "a control token's spelling is kept as text, since already_templated is not set"
LOOKS_TEMPLATED = "a row starts with a control token's spelling"


class Preference(NamedTuple):
    """What a preference example has besides its tokens. `Example` explains the fields."""

    second: int = 0
    # The length of the prompt that its two sequences share.
    shared: int = 0
    margin: float = 0.0
    rating: int = 0


@dataclass
class EncodedRow:
    # Tokens, and which of them are supervised. Most rows give one such sequence.
    sequences: list[tuple[Tokens, list[bool]]]
    truncated: bool
    unread_keys: frozenset[str] = frozenset()
    remarks: set[str] = field(default_factory=set)
    # For a preference row, one for each sequence.
    preferences: list[Preference] = field(default_factory=list)


class Encoder:
    """The encoder without a chat template: each prompt, then its reply and the EOS token."""

    # The date that the tokens depend on, if any.
    day: str | None = None
    # Whether the template reads `enable_thinking`.
    has_thinking_switch = False

    def __init__(self, tokenizer: Any, args: DataArgument, positions: int | None = None) -> None:
        self.tokenizer, self.args = tokenizer, args
        self.lengths = LengthLimits.of(args, tokenizer, positions)
        self.controls = ControlTokens(tokenizer, args.already_templated)
        self.fallbacks: set[str] = set()
        self._batch_encoded: dict[str, Tokens] = {}
        # A row's texts share their start, so most pieces of a long one are tokenized repeatedly.
        self._cached_encode: Encode | None = None
        # What the tokenizer puts in front of a text, such as BOS.
        self.start_tokens = special_tokens_around(tokenizer)[0]

    def encode(self, rows: Sequence[Conversation]) -> list[EncodedRow | RowError]:
        """Tokenizes the rows' texts in one call, which runs on every core."""
        self.fallbacks = set()  # those of these rows alone, since each source caches its own
        rows = [
            self._escaped(apply_prompt_settings(row, self.args, self.has_thinking_switch))
            for row in rows
        ]
        plans: list[list[str] | RowError] = [
            [] if row.tokenized else self._result_or_error(self._plan, row) for row in rows
        ]
        texts = list(
            dict.fromkeys(text for plan in plans if isinstance(plan, list) for text in plan)
        )
        texts = [text for text in texts if not self.controls.is_escaped(text)]
        self._batch_encoded = dict(zip(texts, encode_texts(self.tokenizer, texts), strict=True))
        self._cached_encode = functools.lru_cache(_CACHED_PIECES)(plain_encoder(self.tokenizer))
        try:
            return [
                plan
                if isinstance(plan, RowError)
                else self._result_or_error(self._finish, row, plan)
                for row, plan in zip(rows, plans, strict=True)
            ]
        finally:
            self._batch_encoded, self._cached_encode = {}, None

    def tokens(self, text: str) -> Tokens:
        """A control token's spelling becomes that token, unless the text was escaped."""
        if text in self._batch_encoded:
            return list(self._batch_encoded[text])
        encode = functools.partial(
            encode_in_pieces, self._cached_encode or plain_encoder(self.tokenizer)
        )
        return encode_escaped(encode, text) if self.controls.is_escaped(text) else encode(text)

    def text_tokens(self, text: str) -> Tokens:
        """The tokens of a user's text."""
        return self.tokens(self.controls.escape(text))

    def continuation(self, text: str) -> Tokens:
        return continuation(self.tokens, text)

    def _escaped(self, row: Conversation) -> Conversation:
        escape = self.controls.escape
        messages = [escape(message, message["role"] == "assistant") for message in row.messages]
        if row.text and (document := self.controls.without_end(row.text)) != row.text:
            row = dataclasses.replace(row, text=document)
        text, variables = escape(row.text), escape(row.variables)
        if (messages, text, variables) == (row.messages, row.text, row.variables):
            return row
        remarks = row.remarks | {SPELLS_CONTROL}
        first = row.text or next((m["content"] for m in row.messages if m["role"] == "user"), "")
        if self.controls.opens(first):
            remarks |= {LOOKS_TEMPLATED}
        return dataclasses.replace(
            row, messages=messages, text=text, variables=variables, remarks=remarks
        )

    @property
    def eos(self) -> int:
        if self.tokenizer.eos_token_id is None:
            raise InputError(
                "The tokenizer has no EOS token to end examples with. Set tokenizer_name_or_path, "
                "or a chat_template that ends each turn with a special token."
            )
        return self.tokenizer.eos_token_id

    @staticmethod
    def _result_or_error(work: Any, *inputs: Any) -> Any:
        try:
            return work(*inputs)
        except RowError as error:
            return error

    def _plan(self, row: Conversation) -> list[str]:
        """The texts that `_encode` starts from."""
        if row.text is not None:
            return [row.text]
        has_calls = any("tool_calls" in message for message in row.messages)
        if row.from_messages or row.variables or has_calls or row.messages[0]["role"] != "user":
            raise RowError(
                "messages, `system`, `tools` and template variables need a chat_template, and "
                "there is none. Set it to a Jinja file or an instruct model's name"
            )
        return [
            (reasoning.join(THINK) if (reasoning := m.get("reasoning_content")) else "")
            + m["content"]
            for m in row.messages
        ]

    def _finish(self, row: Conversation, texts: list[str]) -> EncodedRow:
        if row.tokenized:
            return self._already_tokenized(row)
        encoded = self._encode(row, texts)
        encoded.remarks |= row.remarks
        if self.args.train_on_prompt and row.text is None:
            encoded.sequences = list(_with_prompts_supervised(encoded.sequences))
        return encoded

    def _already_tokenized(self, row: Conversation) -> EncodedRow:
        if self.args.train_on_prompt or self.args.mask_history:
            raise RowError(
                "it has its own labels, so train_on_prompt and mask_history cannot apply"
            )
        size = self.lengths.example
        is_long = any(len(tokens) > size for tokens, _ in row.tokenized)
        cut = [(tokens[:size], learned[:size]) for tokens, learned in row.tokenized]
        return EncodedRow(cut if self.lengths.cuts or not is_long else [], is_long)

    def _encode(self, row: Conversation, texts: list[str]) -> EncodedRow:
        pieces = [self.tokens(text) for text in texts]
        if row.text is None:
            return self._exchanges(pieces, list(map(is_supervised, row.messages[1::2])))
        # Text that was rendered beforehand may spell out its own first and last token.
        (text,) = pieces
        tokens = (
            text
            if text[: len(self.start_tokens)] == self.start_tokens
            else self.start_tokens + text
        )
        tokens += [] if tokens[-1:] == [self.eos] else [self.eos]
        # A window would separate a rendered conversation's reply from its question.
        is_chat = self.controls.already_templated and self.controls.opens(row.text)
        size = self.lengths.example if is_chat else self.lengths.window
        return EncodedRow(self._windows(tokens, size), truncated=False)

    def _windows(self, tokens: Tokens, size: int) -> list[tuple[Tokens, list[bool]]]:
        """Each starts with BOS and the token before it, so that every token is learned once."""
        start_tokens = self.start_tokens if size > len(self.start_tokens) + 1 else []
        windows = [(tokens[:size], [True] * min(size, len(tokens)))]
        given = len(start_tokens) + 1
        for start in range(size, len(tokens), size - given):
            window = start_tokens + tokens[start - 1 : start + size - given]
            windows.append((window, [False] * given + [True] * (len(window) - given)))
        return windows

    def _exchanges(self, pieces: list[Tokens], are_learned: list[bool]) -> EncodedRow:
        pairs = list(zip(pieces[::2], pieces[1::2], are_learned, strict=True))
        shares_room = self.lengths.long_rows == "balance"
        from_the_start = shares_room and not self.args.mask_history
        truncated = False
        turns: list[tuple[Tokens, Tokens, bool]] = []
        room = self.lengths.example - len(self.start_tokens)
        for source, reply, learned in pairs if from_the_start else reversed(pairs):
            target = [*reply, self.eos]
            if truncated := len(source) + len(target) > room:
                most = self.lengths.prompt_room(len(target)) - len(self.start_tokens)
                most = prompt_share(len(source), len(target), room) if shares_room else most
                # A source loses its start: its end is what the reply follows from.
                source = source[max(len(source) - most, 0) :]
                if self.lengths.cuts and (not turns or (from_the_start and source)):
                    turns.append((source, target[: max(room - len(source), 0)], learned))
                break
            turns.append((source, target, learned))
            room -= len(source) + len(target)

        tokens, supervised = list(self.start_tokens), [False] * len(self.start_tokens)
        for source, target, learned in turns if from_the_start else reversed(turns):
            tokens += source + target
            supervised += [False] * len(source) + [learned] * len(target)
        return EncodedRow([(tokens, supervised)] if turns else [], truncated)


def _with_prompts_supervised(
    sequences: list[tuple[Tokens, list[bool]]],
) -> Iterator[tuple[Tokens, list[bool]]]:
    """A history that several of a row's sequences start with is supervised only in the first."""
    # Kept sorted, so that a sequence has its longest common prefix with a neighbour.
    earlier: list[NDArray[np.int32]] = []
    for tokens, supervised in sequences:
        own = np.array(tokens, np.int32)
        at = bisect.bisect(earlier, own.tobytes(), key=np.ndarray.tobytes)
        neighbours = earlier[max(at - 1, 0) : at + 1]
        seen = max((common_prefix_length(own, other) for other in neighbours), default=0)
        earlier.insert(at, own)
        yield tokens, supervised[:seen] + [True] * (len(tokens) - seen)


def prompt_share(prompt: int, reply: int, room: int) -> int:
    """The prompt's share of `room`. A side under half of it stays whole, or both shrink."""
    if 2 * reply < room:
        return room - reply
    if 2 * prompt < room:
        return prompt
    return room * prompt // max(prompt + reply, 1)
