"""Finds the files of a corpus, and reads them as rows. Running text is cut into documents."""

import functools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from llm.arguments.paths import data_fault, resolve_path
from llm.data.formats import read_lines, read_rows, suffix_of
from llm.data.formats.arrow import dataset_rows
from llm.data.formats.documents import (
    MARKUP_SUFFIXES,
    MAX_DOCUMENT_CHARACTERS,
    PLAIN_SUFFIXES,
    document_rows,
)
from llm.data.formats.excel import excel_rows
from llm.data.formats.rows import Row
from llm.data.formats.tables import NoHeaderError
from llm.data.schemas.values import normalize_key
from llm.data.sources.folders import corpus_splits
from llm.data.sources.source import Source, find_sources, is_saved_dataset, split_sources
from llm.data.sources.split_names import HELD_OUT, group_by_split
from llm.errors import InputError

logger = logging.getLogger(__name__)


def find_corpus(
    name: str, subset: str | None = None, keys: Sequence[str] = ("text",)
) -> dict[str, Source]:
    """Its `train` text, which is all that is not named as `dev` or `test`, and those two."""
    if fault := data_fault(name):
        raise InputError(f"{name!r}: {fault}")
    path = resolve_path(name) / (subset or "")
    if path.is_dir() and not is_saved_dataset(path):
        splits = split_sources(str(path), corpus_splits(path, keys))
    else:
        splits = find_sources(name, subset)
    if len(splits) == 1:
        return {"train": next(iter(splits.values()))}
    if "train" not in splits:
        raise InputError(f"{name} has no train split, only {', '.join(splits)}. Name its files.")
    return {split: splits[split] for split in ("train", *HELD_OUT) if split in splits}


def training_sources(names: Sequence[str], subset: str | None, keys: Sequence[str]) -> list[Source]:
    """Without the dev and test files, also where a shell has expanded `data/*` to them."""
    files = [resolve_path(name) for name in names if resolve_path(name).is_file()]
    held_out = [
        f for split, some in group_by_split(files).items() if split in HELD_OUT for f in some
    ]
    corpora = [
        find_corpus(name, subset, keys) for name in names if resolve_path(name) not in held_out
    ]
    if held_out:  # find_corpus names those of a folder or a pattern
        logger.info(f"By their names, these are held out: {', '.join(map(str, held_out)):.300}.")
    if held_out or any(len(each) > 1 for each in corpora):
        logger.info(
            "Dev and test data stay out of the corpus. To index them, give each as the input of "
            "another output_prefix."
        )
    return [each["train"] for each in corpora]


def corpus_rows(
    source: Source, keys: Sequence[str], encoding: str | None, unit: str | None
) -> Iterator[Row]:
    """`unit` is what a document of running text is: a `file`, a `paragraph` or a `line`.

    By default it is a paragraph, except that one of several small text files is one document. So
    is a file of markup, whose blank lines only separate headings from text.
    """
    if source.table is not None:
        yield from dataset_rows(source.label, source.table)
        return
    is_header = functools.partial(_has_keys, keys)
    for number, path in enumerate(source.files):
        if suffix_of(path) in MARKUP_SUFFIXES:
            rows = document_rows(path, keys[0], encoding, "line" if unit == "line" else "file")
        elif suffix_of(path) in PLAIN_SUFFIXES and _lacks_header(path, keys, encoding):
            is_article = len(source.files) > 1 and path.stat().st_size <= MAX_DOCUMENT_CHARACTERS
            own_unit = unit or ("file" if is_article else "paragraph")
            rows = document_rows(path, keys[0], encoding, own_unit)
        elif source.sheets:
            rows = excel_rows(path, is_header, source.sheets)
        else:
            rows = read_rows(path, encoding, is_header)
        try:
            yield from (row._replace(file=number) if number else row for row in rows)
        except NoHeaderError:
            raise InputError(
                f"{path} is not JSON, and has no header with {', '.join(keys)}. Set json_keys; or, "
                "if it is running text, end its name in .txt."
            ) from None


def _has_keys(keys: Sequence[str], names: Sequence[str]) -> bool:
    return set(map(normalize_key, keys)) <= {normalize_key(name[:200]) for name in names}


def _lacks_header(path: Path, keys: Sequence[str], encoding: str | None) -> bool:
    """A `.txt` file may also hold JSON, or a table whose first line names the keys."""
    first = next((line.strip() for line in read_lines(path, encoding) if line.strip()), "")
    is_table = "\t" in first and _has_keys(keys, first.split("\t"))
    return not (first.startswith(('{"', "[{")) or is_table)
