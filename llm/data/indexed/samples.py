"""Cuts documents into samples of equal length, and blends several sources of them.

A sample follows from its number and the seed alone, so a run resumes anywhere, and may grow.
"""

import hashlib
import math
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llm import atomic
from llm.data.indexed.files import IndexedFile
from llm.errors import ScullerError
from llm.stored import digest

VERSION = 1
# Later passes over so few documents are quicker to shuffle again than to save.
_MIN_CACHED = 100_000

# A sample's tokens, a piece for each document in it. The last token is only a target.
Sample = list[NDArray[Any]]


class IndexCache:
    """Caches int64 arrays under a hash of their inputs. The folder is safe to delete.

    A file ends with a checksum, so one that was damaged is built again.
    """

    def __init__(self, folder: Path, mode: int = 0o666) -> None:
        self.folder, self.mode = folder, mode
        self.fallbacks: list[str] = []

    def get(self, inputs: Sequence[Any], build: Callable[[], NDArray[Any]]) -> NDArray[Any]:
        key = digest(str([VERSION, *inputs]), 32)
        file = self.folder / f"{key}.index"
        if (saved := _read(file, key)) is not None:
            return saved
        array = build().astype("<i8", copy=False)
        try:
            with atomic.staging(self.folder) as staged:
                (staged / file.name).touch(self.mode)
                with (staged / file.name).open("wb") as output:
                    output.write(array.data)
                    output.write(_checksum(key, array).to_bytes(8, "little"))
                if _read(file, key) is None:  # another node may have mapped its own by now
                    atomic.publish(staged, self.folder)
        except ScullerError:
            self.fallbacks = [
                f"Indices are not cached: cannot write to {self.folder}. Set data_cache."
            ]
        return array


def _read(file: Path, key: str) -> NDArray[Any] | None:
    with suppress(OSError, ValueError):
        saved = np.memmap(file, "<i8", "r")
        if saved[-1] == _checksum(key, saved[:-1]):
            return saved[:-1]
    return None


def _checksum(key: str, array: NDArray[Any]) -> int:
    return zlib.crc32(array.data, zlib.crc32(key.encode()))


class SampleWindows:
    """In each pass, the documents are shuffled, joined and cut, and the windows shuffled too.

    Windows overlap by one token. Those left over differ from pass to pass, unless `keeps_rest`.
    """

    def __init__(
        self,
        file: IndexedFile,
        documents: range | NDArray[Any],
        length: int,
        seed: int,
        cache: IndexCache,
        keep_remainder: bool,
    ) -> None:
        self.file, self.documents, self.length, self.seed = file, documents, length, seed
        chosen = (
            slice(documents.start, documents.stop) if isinstance(documents, range) else documents
        )
        self.lengths, self.cache = file.lengths[chosen], cache
        self.tokens = int(self.lengths.sum(dtype=np.int64))
        windows = (self.tokens - 1) / length
        self.count = math.ceil(windows) if keep_remainder or windows < 1 else math.floor(windows)
        self.digest = hashlib.sha256(np.ascontiguousarray(self.lengths, "<i4").data).hexdigest()
        self._pass: tuple[int, NDArray[Any]] | None = None

    def __len__(self) -> int:
        return max(self.count, 0)

    def __getitem__(self, number: int) -> Sample:
        epoch, within = divmod(number, self.count)
        index, size = self._index(epoch), len(self.lengths)
        order, ends = index[:size], index[size : 2 * size]
        start = int(index[2 * size + within]) * self.length
        stop = min(start + self.length + 1, self.tokens)
        pieces = []
        for place in range(ends.searchsorted(start, "right"), ends.searchsorted(stop) + 1):
            document = self.file[self.documents[order[place]]]
            first = int(ends[place]) - len(document)
            if len(piece := document[max(start - first, 0) : stop - first]):
                pieces.append(np.asarray(piece))
        return pieces

    def _index(self, epoch: int) -> NDArray[Any]:
        """The documents' order, where each then ends, and the windows' order."""

        def build() -> NDArray[Any]:
            # RandomState's stream is frozen, so a run resumes alike under any numpy.
            random = np.random.RandomState([self.seed, epoch])
            order = random.permutation(len(self.lengths))
            ends = self.lengths[order].cumsum(dtype=np.int64)
            return np.concatenate([order, ends, random.permutation(self.count)])

        if not self._pass or self._pass[0] != epoch:
            is_worth_it = not epoch or len(self.lengths) >= _MIN_CACHED
            inputs = (self.digest, self.length, self.count, self.seed, epoch)
            self._pass = epoch, self.cache.get(inputs, build) if is_worth_it else build()
        return self._pass[1]


def blend_indices(weights: Sequence[float], numbers: range) -> list[tuple[int, int]]:
    """For each of these samples, its source and its number there.

    Source k's sample j is due at time (j + 1/2) / share, and all are taken in the order of time.
    So every stretch has the shares that were asked for, and no table is needed.
    """
    shares, margin = np.array(weights) / sum(weights), len(weights) + 1
    first, last = (
        np.ceil(max(time, 0) * shares - 0.5).astype(np.int64).clip(min=0)
        for time in (numbers.start - margin, numbers.stop + margin)
    )
    sources = np.repeat(np.arange(len(shares)), last - first)
    own = np.concatenate([np.arange(a, b) for a, b in zip(first, last, strict=True)])
    order = np.argsort((own + 0.5) / shares[sources], kind="stable")
    chosen = order[numbers.start - first.sum() :][: len(numbers)]
    return list(zip(sources[chosen].tolist(), own[chosen].tolist(), strict=True))
