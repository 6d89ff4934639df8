"""Megatron's `.bin` and `.idx`: all tokens in a row, and where each sequence lies."""

import copy
import stat
import struct
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from llm.errors import InputError, first_line

_MAGIC = b"MMIDIDX\0\0"
# The magic, the version, the tokens' type, the sequences, and the document boundaries.
_HEADER = struct.Struct("<9sQBQQ")
# 6 and 7 are floats. 9 and 10 are PaddleNLP's.
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
_BLOCK = 2**22
_ADVICE = "Copy it again, or run `sculler preprocess`"


def prefix_of(path: Path) -> Path | None:
    """The data set's prefix, given that prefix or one of its files."""
    if not (name := path.name):
        return None
    for ending in (".bin", ".idx", "_ids.npy", "_idx.npz", ""):
        prefix = path.with_name(name.removesuffix(ending) or name)
        if name.endswith(ending) and any(
            Path(f"{prefix}{end}").is_file() for end in (".idx", ".bin", "_idx.npz")
        ):
            return prefix
    return None


class IndexedFile:
    """Memory-mapped. Opening one checks that the two files fit together."""

    tokens: NDArray[Any]
    lengths: NDArray[Any]
    # In bytes.
    offsets: NDArray[Any]

    def __init__(self, prefix: Path) -> None:
        self.prefix = prefix
        is_old = Path(f"{prefix}_idx.npz").is_file()
        endings = ("_idx.npz", "_ids.npy") if is_old else (".idx", ".bin")
        self.files = [Path(f"{prefix}{ending}") for ending in endings]
        try:
            self._open_old() if is_old else self._open()
            self._check()
        except FileNotFoundError as error:
            raise InputError(f"{error.filename} is missing. {_ADVICE}.") from None
        except (OSError, ValueError, KeyError, EOFError, struct.error) as error:
            raise InputError(
                f"{self.files[0]} cannot be used: {first_line(error)}. {_ADVICE}."
            ) from None

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, number: int) -> NDArray[Any]:
        start = int(self.offsets[number]) // self.tokens.itemsize
        return self.tokens[start : start + int(self.lengths[number])]

    def cut_at(self, positions: Sequence[int]) -> Self:
        """The same tokens, with further document boundaries at these token positions."""
        ends = np.union1d(self.lengths.cumsum(dtype=np.int64), [0, *positions])
        cut = copy.copy(self)
        cut.lengths, cut.offsets = np.diff(ends), ends[:-1] * self.tokens.itemsize
        return cut

    def scan(self) -> tuple[int, int, int]:
        """The least and the largest token, and the CRC-32 of all. It reads the whole file."""
        extremes, checksum = [], 0
        for block in _blocks(self.tokens):
            extremes += [int(block.min()), int(block.max())]
            checksum = zlib.crc32(block.data, checksum)
        return min(extremes), max(extremes), checksum

    def _open(self) -> None:
        index, data = self.files
        with index.open("rb") as file:
            head = file.read(_HEADER.size)
        if not head.startswith(_MAGIC):
            raise ValueError("it is not in Megatron's mmap format")
        _, version, code, count, boundaries = _HEADER.unpack(head)
        if version != 1 or code not in _TYPES:
            raise ValueError(f"it has version {version} and type {code}, not 1 and an integer type")
        size, needed = index.stat().st_size, _HEADER.size + 12 * count + 8 * boundaries
        if size < needed:
            raise ValueError(f"it is cut short, at {size:,} of {needed:,} bytes")
        kind = np.dtype(_TYPES[code])
        if not (count and (held := data.stat().st_size // kind.itemsize)):
            raise ValueError("it has no tokens")
        self.lengths = np.memmap(index, "<i4", "r", _HEADER.size, count)
        self.offsets = np.memmap(index, "<i8", "r", _HEADER.size + 4 * count, count)
        self.tokens = np.memmap(data, kind, "r", shape=held)

    def _open_old(self) -> None:
        """PaddleNLP's earlier pair."""
        self.lengths = np.load(self.files[0])["lens"]
        self.tokens = np.load(self.files[1], "r")
        self.offsets = (self.lengths.cumsum(dtype=np.int64) - self.lengths) * self.tokens.itemsize

    def _check(self) -> None:
        end = 0
        for lengths, offsets in zip(_blocks(self.lengths), _blocks(self.offsets), strict=True):
            sizes = lengths.astype(np.int64) * self.tokens.itemsize
            if sizes.min() < 0 or np.any(offsets != end + sizes.cumsum() - sizes):
                raise ValueError("its lengths and offsets disagree")
            end += int(sizes.sum())
        if end != self.tokens.nbytes:
            raise ValueError(
                f"it describes {end:,} bytes, and {self.files[1].name} has {self.tokens.nbytes:,}"
            )


def token_type(vocabulary: int) -> np.dtype[Any]:
    """Megatron's own choice, so that the files are the same as its."""
    return np.dtype("<u2" if vocabulary < 65_500 else "<i4")


def mode_like(sources: Iterable[Path]) -> int:
    """A mode for a derived file, which only those who can read every source can read."""
    mode = 0o666
    for source in sources:
        own = source.stat().st_mode
        mode &= 0o600 | (0o060 if own & stat.S_IRGRP else 0) | (0o006 if own & stat.S_IROTH else 0)
    return mode


class IndexedWriter:
    """Each sequence is a document. Their lengths wait on disk, so memory stays flat."""

    def __init__(self, prefix: Path, kind: np.dtype[Any], mode: int = 0o666) -> None:
        self.prefix, self.kind, self.count, self.checksum = prefix, kind, 0, 0
        # Each token id that it has written.
        self.ids: NDArray[Any] = np.empty(0, np.int32)
        for ending in (".bin", ".idx"):
            Path(f"{prefix}{ending}").touch(mode)
        self._data = Path(f"{prefix}.bin").open("wb")  # noqa: SIM115
        self._lengths = tempfile.TemporaryFile(dir=prefix.parent)  # noqa: SIM115

    def add(self, tokens: NDArray[Any], lengths: NDArray[Any]) -> None:
        self._data.write(data := tokens.astype(self.kind, copy=False).tobytes())
        self.checksum = zlib.crc32(data, self.checksum)
        self.ids = np.flatnonzero(np.bincount(np.concatenate([self.ids, tokens])))
        self._lengths.write(lengths.astype("<i4", copy=False).tobytes())
        self.count += len(lengths)

    def finish(self) -> None:
        (code,) = (code for code, kind in _TYPES.items() if kind == self.kind)
        with Path(f"{self.prefix}.idx").open("wb") as index:
            index.write(_HEADER.pack(_MAGIC, 1, code, self.count, self.count + 1))
            index.writelines(block.tobytes() for block in self._written())
            end = 0
            for lengths in self._written():
                sizes = lengths.astype("<i8") * self.kind.itemsize
                index.write((end + sizes.cumsum() - sizes).tobytes())
                end += int(sizes.sum())
            for start in range(0, self.count + 1, _BLOCK):
                index.write(
                    np.arange(start, min(start + _BLOCK, self.count + 1), dtype="<i8").tobytes()
                )

    def close(self) -> None:
        self._lengths.close()
        self._data.close()

    def _written(self) -> Iterator[NDArray[Any]]:
        self._lengths.seek(0)
        while block := self._lengths.read(_BLOCK):
            yield np.frombuffer(block, "<i4")


def _blocks(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    return (array[start : start + _BLOCK] for start in range(0, len(array), _BLOCK))
