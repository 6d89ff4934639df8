"""Turns conversations into prompts, by encoding them as training would and cutting the reply."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from llm.arguments import DataArgument
from llm.data.chat.base_templates import saved_prompt_settings
from llm.data.chat.chat_encoder import make_encoder
from llm.data.chat.encoder import EncodedRow, Tokens
from llm.data.formats.rows import RowError
from llm.data.lengths import NO_LIMIT, LengthLimits
from llm.data.schemas.conversation import Conversation

_DUMMY_REPLY = {"role": "assistant", "content": "x"}


@dataclass(frozen=True)
class Prompt:
    tokens: Tokens
    # The reply that the row came with, if any.
    reference: str | None = None
    truncated: bool = False
    # Whether the model continues plain text, instead of starting a reply.
    continues_text: bool = False


class PromptBuilder:
    """Builds prompts for generation.

    A prompt of up to `limit` tokens stays whole. A longer one loses its oldest exchanges, down to
    `shortened` tokens if possible, to leave room for the reply. With `cuts`, its last question may
    be truncated too.
    """

    def __init__(
        self,
        tokenizer: Any,
        limit: int = NO_LIMIT,
        shortened: int | None = None,
        cuts: bool = False,
    ) -> None:

        settings: dict[str, Any] = saved_prompt_settings(tokenizer) | {"mask_history": True}
        self.limit, self.shortened, self.cuts = limit, shortened or limit, cuts
        self.encoder = make_encoder(tokenizer, DataArgument(**settings), NO_LIMIT)
        # The stand-in reply must not take any of the prompt's room.
        (trial,) = self.encoder.encode(
            [Conversation([{"role": "user", "content": "x"}, _DUMMY_REPLY])]
        )
        self._reply = sum(trial.sequences[-1][1]) if isinstance(trial, EncodedRow) else 0

    def build(self, rows: Sequence[Conversation]) -> list[Prompt | RowError]:
        """A conversation's last reply, if it ends with one, is left for the model to write."""
        chats = [self._with_dummy_reply(row) for row in rows if row.text is None]
        encoded = iter(map(self._with_room, chats, self._encode(chats, self.limit)))
        return [
            self._prompt(row, next(encoded)) if row.text is None else self._text_prompt(row.text)
            for row in rows
        ]

    def reply_tokens(
        self, reply: dict[str, Any], variables: dict[str, Any] | None = None
    ) -> Tokens:
        """The tokens that training would learn for this assistant message, with its end token."""
        messages = [{"role": "user", "content": "x"}, {"role": "assistant", **reply}]
        (encoded,) = self._encode([Conversation(messages, variables or {})], NO_LIMIT)
        if isinstance(encoded, RowError):
            raise encoded
        tokens, supervised = encoded.sequences[-1]
        return list(itertools.compress(tokens, supervised))

    def _encode(
        self, chats: Sequence[Conversation], limit: int, long_rows: str | None = None
    ) -> list[EncodedRow | RowError]:
        self.encoder.lengths = LengthLimits(limit + self._reply, limit, limit, long_rows)
        return self.encoder.encode(chats)

    def _with_room(
        self, chat: Conversation, encoded: EncodedRow | RowError
    ) -> EncodedRow | RowError:
        """A prompt that cannot stay whole makes room for the reply too."""
        if isinstance(encoded, RowError) or not encoded.truncated:
            return encoded
        if not (encoded.sequences or self.cuts):
            return self._too_long()
        (shorter,) = self._encode([chat], self.shortened, None if encoded.sequences else "truncate")
        return shorter if isinstance(shorter, EncodedRow) and shorter.sequences else encoded

    def _too_long(self) -> RowError:
        return RowError(
            f"its prompt is longer than the {self.limit:,} tokens that the model takes. Shorten "
            "it, or set long_rows to truncate"
        )

    def _with_dummy_reply(self, row: Conversation) -> Conversation:
        is_answered = row.messages[-1]["role"] == "assistant" and len(row.messages) > 1
        asked = row.messages[:-1] if is_answered else row.messages
        return dataclasses.replace(row, messages=[*asked, _DUMMY_REPLY])

    def _prompt(self, row: Conversation, encoded: EncodedRow | RowError) -> Prompt | RowError:
        if isinstance(encoded, RowError):
            return encoded
        tokens, supervised = encoded.sequences[-1] if encoded.sequences else ([], [])
        if True not in supervised or supervised.index(True) > self.limit:
            return RowError(
                f"it cannot be cut to {self.shortened:,} tokens. Shorten its system text"
            )
        if supervised[0] or not any(message["content"].strip() for message in row.messages):
            return RowError("its prompt is empty")
        last = row.messages[-1]
        reference = last["content"] if last["role"] == "assistant" else None
        return Prompt(tokens[: supervised.index(True)], reference, encoded.truncated)

    def _text_prompt(self, text: str) -> Prompt | RowError:
        """Plain text gets no template. If it is cut, it keeps its end."""
        start, tokens = self.encoder.start_tokens, self.encoder.text_tokens(text)
        tokens = tokens[len(start) :] if tokens[: len(start)] == start else tokens
        if len(start) + len(tokens) <= self.limit:
            return Prompt(start + tokens, continues_text=True)
        if not self.cuts:
            return self._too_long()
        kept = tokens[len(start) - self.shortened :]
        return Prompt(start + kept, truncated=True, continues_text=True)
