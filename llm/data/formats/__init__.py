"""Reads the rows of one file. Its content tells its format, and its name only breaks a tie."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from llm.data.formats.arrow import parquet_rows
from llm.data.formats.excel import EXCEL_SUFFIXES, excel_rows
from llm.data.formats.json_text import json_rows
from llm.data.formats.rows import BOM, SET_ENCODING, Row
from llm.data.formats.tables import HeaderTest, table_rows
from llm.errors import InputError, first_line

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", ".parquet", *EXCEL_SUFFIXES)

_HEAD, _MAGIC_BYTES = 2**20, 32
_UNREADABLE = {
    b"PK\x03\x04": "a zip archive. Unpack it, or, if it is a workbook, end its name in .xlsx",
    b"\xd0\xcf\x11\xe0": "an old or encrypted Excel workbook. Save it as .xlsx, or as CSV",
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
    if path.suffix.lower() in EXCEL_SUFFIXES:
        yield from excel_rows(path, is_header)
        return
    with _reading(path) as file:
        if file.peek(4).startswith(b"PAR1"):
            yield from parquet_rows(path, file)
            return
        # Bytes that do not decode are kept, so that the error can name their line.
        text = _as_text(path, file, encoding, "surrogateescape")
        if not (start := text.read(_HEAD).lstrip("\ufeff \t\r\n")):
            return
        text.seek(0)
        if re.match(r'\{\s*"|\[\s*[{\[\]]', start) or suffix_of(path) in JSON_SUFFIXES:
            yield from json_rows(path, text, start)
        else:
            text.reconfigure(newline="" if unnamed else None)
            usual = "\t" if suffix_of(path) == ".tsv" else ","
            yield from table_rows(path, text, is_header, usual, unnamed)


def read_text(path: Path, encoding: str | None) -> str:
    with _reading(path) as file:
        return _as_text(path, file, encoding, "strict").read().removeprefix(BOM)


def read_lines(path: Path, encoding: str | None) -> Iterator[str]:
    """Bytes that do not decode are kept, so that the error can name their line."""
    with _reading(path) as file:
        text = _as_text(path, file, encoding, "surrogateescape")
        yield text.readline().removeprefix(BOM)
        yield from text


@contextmanager
def _reading(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file:
            yield gzip.open(file) if file.peek(2).startswith(b"\x1f\x8b") else file  # noqa: SIM115
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is damaged: {first_line(error)}. Copy it again.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except UnicodeError:
        raise InputError(f"{path} does not decode as text. {SET_ENCODING}.") from None


def _as_text(path: Path, file: Any, encoding: str | None, errors: str) -> io.TextIOWrapper:
    head = file.peek(_MAGIC_BYTES)
    for magic, what in _UNREADABLE.items():
        if head.startswith(magic):
            raise InputError(f"{path} is {what}.")
    # Much of UTF-16 is also valid UTF-8, and would be read as other text without an error.
    if not encoding and (head.startswith((b"\xff\xfe", b"\xfe\xff")) or b"\0" in head[:2]):
        raise InputError(
            f"{path} looks like UTF-16. Set `encoding` to utf-16, or save it as UTF-8."
        )
    return io.TextIOWrapper(file, encoding or "utf-8-sig", errors)
