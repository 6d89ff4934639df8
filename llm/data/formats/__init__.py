"""Reads the rows of one file. Its content tells its format, and its name only breaks a tie."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from llm.data.formats.arrow import parquet_rows
from llm.data.formats.json_text import json_rows
from llm.data.formats.rows import SET_ENCODING, Aside, Row
from llm.data.formats.tables import HeaderTest, table_rows
from llm.errors import InputError, first_line

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", ".parquet")

_HEAD = 2**20
_UNREADABLE = {
    b"PK\x03\x04": "a zip archive or a workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    b"BZh9": "compressed with bzip2. Unpack it, or use gzip",
    b"\xff\xff\xff\xff": "an Arrow file. Give the folder that save_to_disk wrote",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`",
}


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_rows(
    path: Path, encoding: str | None, is_header: HeaderTest, unnamed: Sequence[str] = ()
) -> Iterator[Row]:
    """`unnamed` are the columns of a benchmark's table, which may lack a header.

    Its cells keep their carriage returns, as they do for other tools' published scores.
    """
    with _reading(path) as file:
        yield from _rows(path, file, encoding, is_header, unnamed)


def read_text(path: Path, encoding: str | None) -> str:
    with _reading(path) as file:
        _refuse_binary(path, head := file.read(_HEAD))
        file.seek(0)
        return io.TextIOWrapper(file, _encoding(head, file, encoding)).read()


def read_lines(path: Path, encoding: str | None) -> Iterator[str]:
    """Bytes that do not decode travel on, to be reported with their line."""
    with _reading(path) as file:
        _refuse_binary(path, head := file.read(_HEAD))
        file.seek(0)
        found = _encoding(head, file, encoding)
        file.seek(0)
        yield from io.TextIOWrapper(file, found, "surrogateescape")


@contextmanager
def _reading(path: Path) -> Iterator[Any]:
    try:
        with _open(path) as file:
            yield file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is damaged: {first_line(error)}. Copy it again.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except UnicodeError:
        raise InputError(f"{path} does not decode as text. {SET_ENCODING}.") from None


def _open(path: Path) -> Any:
    with path.open("rb") as file:
        is_gzip = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if is_gzip else path.open("rb")


def _refuse_binary(path: Path, head: bytes) -> None:
    for magic, what in _UNREADABLE.items():
        if head.startswith(magic):
            raise InputError(f"{path} is {what}.")


def _encoding(head: bytes, file: Any, asked: str | None) -> str:
    found = json.detect_encoding(head)  # by a byte-order mark, or UTF-16's zero bytes
    return asked if asked and found == "utf-8" and not _is_utf8(file) else found


def _rows(
    path: Path, file: Any, asked: str | None, is_header: HeaderTest, unnamed: Sequence[str]
) -> Iterator[Row]:
    head = file.read(_HEAD)
    file.seek(0)
    if head.startswith(b"PAR1"):
        yield from parquet_rows(path, file)
        return
    _refuse_binary(path, head)
    encoding = _encoding(head, file, asked)
    if asked and asked != encoding and not asked.replace("_", "-").lower().startswith(encoding[:5]):
        yield Row(1, Aside(f"a file is in {encoding}, and was read so, not as {asked}"))
    start = head.decode(encoding, "ignore").lstrip("\ufeff \t\r\n")
    if not start:
        return
    # Bytes that do not decode travel on, to be reported with their line.
    is_json = re.match(r'\{\s*"|\[\s*[{\[\]]', start) or suffix_of(path) in JSON_SUFFIXES
    newline = "" if unnamed and not is_json else None
    with io.TextIOWrapper(file, encoding, "surrogateescape", newline) as text:
        if is_json:
            yield from json_rows(path, text, start)
        else:
            usual = "\t" if suffix_of(path) == ".tsv" else ","
            yield from table_rows(path, text, is_header, usual, unnamed)


def _is_utf8(file: Any) -> bool:
    """Whether its first text beyond ASCII is valid UTF-8, which other encodings hardly ever are."""
    try:
        while (block := file.read(_HEAD)).isascii():
            if not block:
                return False
        codecs.getincrementaldecoder("utf-8")().decode(block + file.read(_HEAD))
    except UnicodeDecodeError:
        return False
    finally:
        file.seek(0)
    return True
