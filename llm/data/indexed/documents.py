"""Finds the files of a corpus, and reads them as rows. Running text is cut into documents."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

from llm.arguments.paths import data_fault, locate
from llm.data.folders import corpus_files
from llm.data.formats import read_lines, read_rows, suffix_of
from llm.data.formats.arrow import dataset_rows
from llm.data.formats.rows import Row, RowError, check_decoded
from llm.data.formats.tables import NoHeaderError
from llm.data.messages import plain_key
from llm.data.sources import Source, files_source, find_sources
from llm.errors import InputError

# A longer document is ended at its next line, so that no file is ever held whole.
_LONGEST = 2**20


def find_corpus(name: str, subset: str | None = None) -> Source:
    """A folder is all of its data files. Of a data set with splits, it is `train`."""
    if fault := data_fault(name):
        raise InputError(f"{name!r}: {fault}")
    path = locate(name)
    is_saved = any((path / file).is_file() for file in ("state.json", "dataset_dict.json"))
    if path.is_dir() and not (subset or is_saved):
        return files_source(str(path), corpus_files(path))
    splits = find_sources(name, subset)
    if len(splits) > 1 and "train" not in splits:
        raise InputError(f"{name} has no train split, only {', '.join(splits)}. Name its files.")
    return splits.get("train") or next(iter(splits.values()))


def corpus_rows(
    source: Source, keys: Sequence[str], encoding: str | None, unit: str
) -> Iterator[Row]:
    """`unit` is what a document of running text is: a `paragraph` or a `line`."""
    if source.table is not None:
        yield from dataset_rows(source.label, source.table)
        return
    is_header = functools.partial(_has_keys, keys)
    for number, path in enumerate(source.files):
        is_text = suffix_of(path) == ".txt" and _lacks_header(path, keys, encoding)
        rows = (
            _documents(path, keys[0], encoding, unit)
            if is_text
            else read_rows(path, encoding, is_header)
        )
        try:
            yield from (row._replace(file=number) if number else row for row in rows)
        except NoHeaderError:
            raise InputError(
                f"{path} is no JSON, and has no header with {', '.join(keys)}. Set json_keys; or, "
                "if it is running text, end its name in .txt."
            ) from None


def _has_keys(keys: Sequence[str], names: Sequence[str]) -> bool:
    return set(map(plain_key, keys)) <= {plain_key(name[:200]) for name in names}


def _lacks_header(path: Path, keys: Sequence[str], encoding: str | None) -> bool:
    """A `.txt` file may also hold JSON, or a table whose first line names the keys."""
    first = next((line.strip() for line in read_lines(path, encoding) if line.strip()), "")
    is_table = "\t" in first and _has_keys(keys, first.split("\t"))
    return not (first.startswith(('{"', "[{")) or is_table)


def _documents(path: Path, key: str, encoding: str | None, unit: str) -> Iterator[Row]:
    lines: list[str] = []
    first = size = 0
    for number, line in enumerate(read_lines(path, encoding), 1):
        if line.strip():
            first = first if lines else number
            lines.append(line)
            size += len(line)
        if lines and (unit == "line" or not line.strip() or size > _LONGEST):
            yield _document(first, key, lines)
            lines, size = [], 0
    if lines:
        yield _document(first, key, lines)


def _document(line: int, key: str, lines: list[str]) -> Row:
    text = "".join(lines).removesuffix("\n")
    try:
        check_decoded(text)
    except RowError as error:
        return Row(line, error)
    return Row(line, {key: text})
