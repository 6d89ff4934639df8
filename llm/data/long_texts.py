"""Tokenizes a long text in overlapping pieces, to the tokens that it would get whole.

A tokenizer holds a few hundred bytes for each character of the text that it is given.
"""

from collections.abc import Callable, Sequence
from typing import Any

Tokens = list[int]
Encode = Callable[[str], Tokens]

PIECE_CHARACTERS = 2**18
_OVERLAP = 2**12
# A run of one character is cut into equal tokens from its start, and only some starts agree.
_STARTS_TRIED = 256
_MIN_COMPARED = 8


def encode_texts(tokenizer: Any, texts: Sequence[str]) -> list[Tokens]:
    """Without special tokens. The short texts go in one call, which runs on every core."""
    short = [text for text in texts if len(text) <= PIECE_CHARACTERS]
    options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
    encoded = iter(tokenizer(short, **options)["input_ids"] if short else [])
    encode = plain_encoder(tokenizer)
    return [
        next(encoded) if len(text) <= PIECE_CHARACTERS else encode_in_pieces(encode, text)
        for text in texts
    ]


def special_tokens_around(tokenizer: Any) -> tuple[Tokens, Tokens]:
    """What the tokenizer puts before a text, and after it."""
    bare, wrapped = plain_encoder(tokenizer)("a"), tokenizer.encode("a")
    start = wrapped.index(bare[0])
    return wrapped[:start], wrapped[start + len(bare) :]


def plain_encoder(tokenizer: Any) -> Encode:
    def encode(text: str) -> Tokens:
        tokens = tokenizer.encode(text, add_special_tokens=False, verbose=False)
        # With one object for equal tokens, the list takes a fifth of the memory.
        return list(map(dict[int, int]().setdefault, tokens, tokens))

    return encode


def encode_in_pieces(encode: Encode, text: str) -> Tokens:
    """`encode(text)`. Two pieces are joined only inside a stretch of tokens that both agree on."""
    tokens: Tokens = []
    start, size, overlap = 0, PIECE_CHARACTERS, Tokens()
    while True:
        piece = text[start : start + size]
        found = encode(piece)
        if found[: len(overlap)] != overlap:  # these tokens depend on text far after them
            return list(encode(text))
        if start + size >= len(text):
            return tokens + found[len(overlap) :]
        if not (restart := _restart(encode, piece, found)):
            size *= 2
            continue
        offset, ending = restart
        # The last tokens may change once the text goes on, so they are left to the next piece.
        half = len(ending) // 2
        tokens += found[len(overlap) : -half]
        start, size, overlap = start + offset, PIECE_CHARACTERS, ending[:-half]


def _restart(encode: Encode, piece: str, tokens: Tokens) -> tuple[int, Tokens] | None:
    """An offset near the end from which tokenizing gives the same last tokens, and those tokens."""
    first = len(piece) - _OVERLAP
    for offset in range(first, first + _STARTS_TRIED):
        ending = encode(piece[offset:])
        compared = len(ending) * 3 // 4
        if compared >= _MIN_COMPARED and ending[-compared:] == tokens[-compared:]:
            return offset, ending
    return None
