"""Turns conversations into prompts, by encoding them as training would and cutting the reply."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from llm.arguments import DataArgument
from llm.data.base_templates import prompting_of
from llm.data.chat_encoder import ChatEncoder
from llm.data.encoder import Encoded, Encoder, Tokens
from llm.data.formats.rows import RowError
from llm.data.shapes import Conversation

NO_LIMIT = 2**30
_STAND_IN = {"role": "assistant", "content": "x"}


@dataclass(frozen=True)
class Prompt:
    tokens: Tokens
    # The reply that the row came with, if any.
    reference: str | None = None
    truncated: bool = False
    # Whether the reply goes on in the middle of a text.
    is_open: bool = False


class Prompter:
    """A longer prompt than `limit` loses its oldest turns, and then the end of its text."""

    def __init__(self, tokenizer: Any, limit: int = NO_LIMIT) -> None:
        kind = ChatEncoder if tokenizer.chat_template else Encoder
        settings: dict[str, Any] = prompting_of(tokenizer) | {"mask_history": True}
        uncut = DataArgument(**settings, src_length=NO_LIMIT, max_length=NO_LIMIT)
        self.limit, self.encoder = limit, kind(tokenizer, uncut)
        # The stand-in reply must not take any of the prompt's room.
        (trial,) = self.encoder.encode(
            [Conversation([{"role": "user", "content": "x"}, _STAND_IN])]
        )
        reply = sum(trial.sequences[-1][1]) if isinstance(trial, Encoded) else 0
        self.encoder.args = DataArgument(**settings, src_length=limit, max_length=limit + reply)

    def build(self, rows: Sequence[Conversation]) -> list[Prompt | RowError]:
        """A conversation's last reply, if it ends with one, is left for the model to write."""
        chats = [self._asking(row) for row in rows if row.text is None]
        encoded = iter(self.encoder.encode(chats))
        return [
            self._prompt(row, next(encoded)) if row.text is None else self._continued(row.text)
            for row in rows
        ]

    def _asking(self, row: Conversation) -> Conversation:
        is_answered = row.messages[-1]["role"] == "assistant" and len(row.messages) > 1
        asked = row.messages[:-1] if is_answered else row.messages
        return dataclasses.replace(row, messages=[*asked, _STAND_IN])

    def _prompt(self, row: Conversation, encoded: Encoded | RowError) -> Prompt | RowError:
        if isinstance(encoded, RowError):
            return encoded
        tokens, supervised = encoded.sequences[-1] if encoded.sequences else ([], [])
        if True not in supervised or supervised.index(True) > self.limit:
            return RowError(f"it cannot be cut to {self.limit:,} tokens. Shorten its system text")
        if supervised[0] or not any(message["content"].strip() for message in row.messages):
            return RowError("its prompt is empty")
        last = row.messages[-1]
        reference = last["content"] if last["role"] == "assistant" else None
        return Prompt(tokens[: supervised.index(True)], reference, encoded.truncated)

    def _continued(self, text: str) -> Prompt:
        """Plain text gets no template, and keeps its end."""
        opening, tokens = self.encoder.opening, self.encoder.tokens(text)
        tokens = tokens[len(opening) :] if tokens[: len(opening)] == opening else tokens
        room = self.limit - len(opening)
        return Prompt(opening + tokens[-room:], truncated=len(tokens) > room, is_open=True)
