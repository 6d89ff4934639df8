"""What the protocol and the grammars need to know of single tokens."""

import functools
from typing import Any

from llguidance import hf

# OpenAI's value for a token that is all but impossible. JSON has no minus infinity.
_LOWEST_LOGPROB = -9999.0


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    @functools.cached_property
    def _byte_tokenizer(self) -> Any:
        """llguidance's, which knows each token's bytes. None for a kind that it cannot read."""
        try:
            return hf.from_tokenizer(self._tokenizer)
        except ValueError:
            return None

    @functools.cached_property
    def special_tokens(self) -> dict[str, int]:
        """The ids of the tokens that a grammar cannot match by their text."""
        added, known = self._tokenizer.added_tokens_decoder.items(), self._byte_tokenizer
        return {
            t.content: number for number, t in added if known and known.is_special_token(number)
        }

    def bytes_of(self, token: int) -> bytes:
        """A token may hold only a part of a character."""
        if self._byte_tokenizer and token < self._byte_tokenizer.vocab_size:
            return self._byte_tokenizer.decode_bytes([token])
        return self._tokenizer.decode([token]).encode()

    def text_of(self, token: int) -> str:
        data = self.bytes_of(token)
        try:
            return data.decode()
        except UnicodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)  # as OpenAI writes it


def finite(logprob: float) -> float:
    return max(logprob, _LOWEST_LOGPROB)
