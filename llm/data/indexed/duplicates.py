"""Finds the held-out documents of which the training data has a copy."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llm.data.indexed.files import IndexedFile

_BLOCK, _PROBES = 2**20, 8
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def documents_repeated_in(
    file: IndexedFile, documents: range, others: Sequence[tuple[IndexedFile, range]]
) -> NDArray[Any]:
    """The numbers of those `documents` whose tokens one of `others` has too.

    Only documents that agree in their length and in a few tokens are read whole.
    """
    if not documents:
        return np.empty(0, np.int64)
    numbers, sketches = map(np.concatenate, zip(*_sketches(file, documents), strict=True))
    if not len(known := np.unique(sketches)):
        return numbers
    matched, digests = set[int](), set[bytes]()
    for other, some in others:
        for theirs, their_sketches in _sketches(other, some):
            places = known.searchsorted(their_sketches).clip(max=len(known) - 1)
            is_match = known[places] == their_sketches
            matched.update(their_sketches[is_match].tolist())
            digests.update(_digest(other[number]) for number in theirs[is_match])
    suspects = numbers[np.isin(sketches, np.fromiter(matched, np.uint64))]
    return np.array([n for n in suspects if _digest(file[n]) in digests], np.int64)


def _sketches(file: IndexedFile, documents: range) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    """Blocks of the documents that have tokens, each with a hash of its length and a few."""
    for first in documents[::_BLOCK]:
        numbers = np.arange(first, min(first + _BLOCK, documents.stop))
        numbers = numbers[file.lengths[numbers] > 0]
        lengths = file.lengths[numbers].astype(np.int64)
        starts = file.offsets[numbers] // file.tokens.itemsize
        sketches = lengths.astype(np.uint64)
        for probe in range(_PROBES):
            tokens = file.tokens[starts + lengths * probe // _PROBES]
            sketches = sketches * _MULTIPLIER + tokens.astype(np.uint64)
        yield numbers, sketches


def _digest(tokens: NDArray[Any]) -> bytes:
    return hashlib.blake2b(tokens.astype("<i8").tobytes(), digest_size=16).digest()
