"""Turns a reply's tokens into text as they come, and finds its stop strings."""

from collections.abc import Sequence
from typing import Any

from llm.inference.requests import SamplingParams, TokenIds

# The longest character has this many bytes, and so at most this many tokens.
_CHARACTER_TOKENS = 4


def decode(tokenizer: Any, tokens: Sequence[int], special: bool = False) -> str:
    return tokenizer.decode(
        tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=False
    )


class Detokenizer:
    """Decodes only the last few tokens at each step, so a reply takes linear time.

    A token's text depends on the one before it: SentencePiece drops a leading space. So new tokens
    are decoded after the previous piece's, whose own text is then cut off. `tokenizers` has this
    as `DecodeStream`, but not every tokenizer is built on it, and it cannot flush a last character.
    """

    def __init__(self, tokenizer: Any, params: SamplingParams, prompt: TokenIds) -> None:
        self._tokenizer, self._params = tokenizer, params
        self._previous: list[int] = []
        if params.continues_text:
            # With byte fallback, starting inside a character would spoil all bytes after it too.
            ends = [prompt[-count:].tolist() for count in range(_CHARACTER_TOKENS, 0, -1)]
            whole = (end for end in ends if not self._decode(end).startswith("\ufffd"))
            self._previous = next(whole, ends[0])
        self._undecoded: list[int] = []
        # Text that may be the start of a stop string.
        self._held = ""
        self._pieces: list[str] = []
        self.found_stop_string = False

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def add(self, tokens: Sequence[int], is_last: bool) -> str:
        """Returns the text that has become final. It ends before the first stop string."""
        self._undecoded += tokens
        text, stop_strings = self._held + self._next_text(is_last), self._params.stop_strings
        end = len(text)
        if starts := [text.index(stop) for stop in stop_strings if stop in text]:
            end, self.found_stop_string = min(starts), True
        elif stop_strings and not is_last:
            end = next(
                n for n in range(end + 1) if any(s.startswith(text[n:]) for s in stop_strings)
            )
        self._held = text[end:]
        self._pieces.append(text[:end])
        return text[:end]

    def _next_text(self, is_last: bool) -> str:
        before, both = self._decode(self._previous), self._decode(self._previous + self._undecoded)
        text = both[len(before) :] if both.startswith(before) else self._decode(self._undecoded)
        if not is_last and (not text or text.endswith("\ufffd")):  # a character is incomplete
            return ""
        self._previous, self._undecoded = self._undecoded, []
        return text

    def _decode(self, tokens: list[int]) -> str:
        return decode(self._tokenizer, tokens, self._params.keep_special_tokens)
