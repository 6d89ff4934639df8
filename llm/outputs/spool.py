"""Collections that keep their items in a temporary file, so that memory does not grow with them."""

import os
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_BYTES_IN_MEMORY = 2**20


class Spool(Generic[T]):
    """A list that can be appended to, and read from its start any number of times."""

    def __init__(self, items: Iterable[T] = ()) -> None:
        # The file has no name, so only this process can have written what it unpickles.
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._count = 0
        for item in items:
            self.append(item)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[T]:
        offset = 0
        for _ in range(self._count):
            item = self.read(offset)
            offset = self._file.tell()
            yield item

    def append(self, item: T) -> int:
        """Returns the item's offset, for `read`."""
        offset = self._file.seek(0, os.SEEK_END)
        self._file.write(pickle.dumps(item))
        self._count += 1
        return offset

    def read(self, offset: int) -> T:
        self._file.seek(offset)
        return pickle.load(self._file)


class SpooledDict(MutableMapping[str, Any]):
    """Only its keys are in memory."""

    def __init__(self) -> None:
        self._offsets, self._values = dict[str, int](), Spool[Any]()

    def __len__(self) -> int:
        return len(self._offsets)

    def __iter__(self) -> Iterator[str]:
        return iter(self._offsets)

    def __getitem__(self, key: str) -> Any:
        return self._values.read(self._offsets[key])

    def __setitem__(self, key: str, value: Any) -> None:
        self._offsets[key] = self._values.append(value)

    def __delitem__(self, key: str) -> None:
        del self._offsets[key]
