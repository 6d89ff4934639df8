"""Finds what a data set's name stands for: files, a folder, a saved data set or a hub's."""

import logging
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llm.arguments.paths import looks_like_hub, resolve_path
from llm.data.formats import SUFFIXES, read_rows, suffix_of
from llm.data.formats.arrow import dataset_rows
from llm.data.formats.documents import document_rows, is_prose
from llm.data.formats.excel import EXCEL_SUFFIXES, excel_rows, sheet_names
from llm.data.formats.rows import Row, SkippedLine
from llm.data.schemas.row_schema import RowSchema
from llm.data.sources.folders import corpus_splits, data_files, is_document_folder, split_paths
from llm.data.sources.hub_datasets import load_hub_dataset
from llm.data.sources.split_names import (
    HELD_OUT,
    SPLIT_NAMES,
    UNSPLIT,
    group_by_split,
    mentioned_split,
)
from llm.errors import InputError, first_line
from llm.hub.errors import HubError
from llm.outputs.inventory import find_matches

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    """The rows of one split of one data set."""

    label: str
    files: tuple[Path, ...]
    # A list of rows, or a `datasets` data set, whose files are then its Arrow files, if any.
    table: Any = None
    schema: RowSchema = field(default_factory=RowSchema)
    # The first rows that are used, if not all.
    limit: int | None = None
    # The sheets of a workbook that are read, if not all.
    sheets: tuple[str, ...] = ()
    # Whether a file of running text is read as documents. Otherwise it is an error.
    reads_documents: bool = False

    def rows(self, encoding: str | None) -> Iterator[Row]:
        readers = (
            (self._file_rows(path, encoding) for path in self.files)
            if self.table is None
            else [dataset_rows(self.label, self.table)]
        )
        rows = ((file, row) for file, reader in enumerate(readers) for row in reader)
        for number, (file, row) in enumerate(rows):
            yield Row(row.line, row.content, row.item, file, number)

    def place(self, file: int, line: int, item: int) -> str:
        name = self.files[file] if self.table is None else self.label
        if self.table is None and suffix_of(self.files[file]) in EXCEL_SUFFIXES:
            return str(name) + (f", sheet {item}" if item else "") + f", row {line}"
        return str(name) + (f", line {line}" if line else "") + (f", row {item}" if item else "")

    def _file_rows(self, path: Path, encoding: str | None) -> Iterator[Row]:
        is_header = self.schema.is_header
        if self.sheets:
            return excel_rows(path, is_header, self.sheets)
        if suffix_of(path) in EXCEL_SUFFIXES and len(_sheets_by_split(path)) > 1:
            raise InputError(f"{path} has sheets for several splits. Name that file alone.")
        if self.reads_documents and is_header(["text"]) and is_prose(path, encoding, is_header):
            # A lone book is read in sections, so that val_size can hold some of it out.
            return document_rows(path, "text", encoding, "file" if self.files[1:] else "section")
        return read_rows(path, encoding, is_header)


def first_rows(rows: Iterator[Row], count: int) -> Iterator[Row]:
    """Takes `count` rows, and any skipped lines between them."""
    while count and (row := next(rows, None)):
        count -= not isinstance(row.content, SkippedLine)
        yield row


def find_sources(
    name: str,
    subset: str | None = None,
    lazy: bool = False,
    named: Collection[Path] = (),
    encoding: str | None = None,
) -> dict[str, Source]:
    """Each split that `name` has.

    `subset` is a hub data set's configuration, a subfolder or a workbook's sheet. `named` are the
    paths that other arguments read.
    """
    path = resolve_path(name)
    if looks_like_hub(name):
        return hub_sources(name, lazy, name=subset)
    if suffix_of(path) in EXCEL_SUFFIXES and path.is_file():
        return _workbook_sources(path, subset)
    if subset:
        if not (path / subset).is_dir():
            raise InputError(
                f"task_name = {subset!r} picks a hub data set's configuration or a subfolder, "
                f"and {name} has none of that name. Remove the key."
            )
        path /= subset
    if is_saved_dataset(path):
        return _saved(path)
    if path.is_dir() and is_document_folder(path, encoding):
        return split_sources(str(path), corpus_splits(path))
    if path.is_dir():
        splits = split_paths(path, named)
        return {split: _split_source(path, split, paths) for split, paths in splits.items()}
    matches = [path] if path.exists() else find_matches(path)
    return split_sources(
        str(path), group_by_split([match for match in matches if not match.is_dir()])
    )


def is_saved_dataset(path: Path) -> bool:
    """Whether the `datasets` library's save_to_disk wrote this folder."""
    return (path / "state.json").is_file() or (path / "dataset_dict.json").is_file()


def split_sources(label: str, splits: dict[str, list[Path]]) -> dict[str, Source]:
    if len(splits) > 1:
        held_out = sorted(
            file.name for split in splits if split != "train" for file in splits[split]
        )
        logger.info(f"{label}: by their names, these are held out: {', '.join(held_out):.200}.")
    return {
        split: files_source(label if split == UNSPLIT else f"{label} ({split})", files)
        for split, files in splits.items()
    }


def files_source(label: str, files: Sequence[Path]) -> Source:
    if not files:
        raise InputError(f"{label} holds no data file. Those end in {', '.join(SUFFIXES)} or .gz.")
    if odd := [file for file in files if not file.is_file()]:
        raise InputError(
            f"{odd[0]} is not a regular file, so it cannot be read twice. Save it first."
        )
    return Source(label if files[1:] else str(files[0]), tuple(sorted(files)))


def hub_sources(
    name: str, lazy: bool, /, split: str | None = None, **options: Any
) -> dict[str, Source]:
    with _explaining_dataset_errors(name, "Check the name and the network", lazy):
        loaded = load_hub_dataset(name, lazy, split, options)
    return _from_tables(f"{name} ({split})" if split else name, loaded)


def _workbook_sources(path: Path, sheet: str | None) -> dict[str, Source]:
    """The sheet that the user names, or else all. Sheets named like dev or test are held out."""
    if sheet and sheet not in (names := sheet_names(path)):
        raise InputError(
            f"task_name = {sheet!r}: {path} has no such sheet. Choose from {', '.join(names):.200}."
        )
    splits = {UNSPLIT: [sheet]} if sheet else _sheets_by_split(path)
    if len(splits) > 1:
        held_out = ", ".join(name for split in HELD_OUT for name in splits.get(split, ()))
        logger.info(f"{path}: by their names, these sheets are held out: {held_out:.200}.")
    return {
        split if len(splits) > 1 else UNSPLIT: Source(
            f"{path} ({', '.join(sheets)})" if sheet or len(splits) > 1 else str(path),
            (path,),
            sheets=tuple(sheets),
        )
        for split, sheets in splits.items()
    }


def _sheets_by_split(path: Path) -> dict[str, list[str]]:
    splits: dict[str, list[str]] = {}
    for name in sheet_names(path):
        split = mentioned_split(Path(re.sub(r"\W+", "_", name)))
        splits.setdefault(split if split in HELD_OUT else "train", []).append(name)
    return splits


def _saved(path: Path) -> dict[str, Source]:
    with _explaining_dataset_errors(str(path), "Check that save_to_disk finished"):
        import datasets

        loaded = datasets.load_from_disk(str(path))
    return _from_tables(str(path), loaded)


def _split_source(folder: Path, split: str, paths: Sequence[Path]) -> Source:
    if len(paths) == 1 and (paths[0] / "state.json").is_file():
        return _saved(paths[0])[UNSPLIT]
    files = [file for path in paths for file in (data_files(path) if path.is_dir() else [path])]
    if split == "train" and (held_out := {*files} - {*group_by_split(files).get("train", files)}):
        raise InputError(
            f"{min(held_out)} is named like dev or test data, and lies among the training files. "
            "Move it, or rename it."
        )
    return files_source(str(folder) if split == UNSPLIT else f"{folder} ({split})", files)


@contextmanager
def _explaining_dataset_errors(what: str, advice: str, lazy: bool = False) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise InputError(
            f"Reading {what} needs `pip install {error.name or 'datasets'}`."
        ) from None
    except HubError as error:
        raise InputError(
            f"Cannot load {what}. No such path exists, and on Hugging Face {error}."
        ) from None
    except Exception as error:  # the hub, Arrow and the file systems share no base class
        if "Config name is missing" in str(error) or "BuilderConfig" in str(error):
            choices = "".join(re.findall(r"\[.*?\]", str(error))[:1])
            raise InputError(f"{what} needs a task_name out of {choices:.300}.") from None
        if str(error).startswith("Bad split") and lazy:
            raise InputError(
                f"{what}: {first_line(error)}. lazy takes only a whole split."
            ) from None
        is_missing = re.search("Hub either|Couldn't find cache", str(error))
        cause = "the hub did not give it" if is_missing else first_line(error)
        raise InputError(f"Cannot load {what}: {cause}. {advice}.") from None


def dataset_source(label: str, table: Any, schema: RowSchema | None = None) -> Source:
    """A source that reads a `datasets` data set, without copying it."""
    files = tuple(Path(entry["filename"]) for entry in getattr(table, "cache_files", ()))
    return Source(label, files, table.with_format(None), schema or RowSchema())


def _from_tables(label: str, loaded: Any) -> dict[str, Source]:
    if not isinstance(loaded, dict):
        return {UNSPLIT: dataset_source(label, loaded)}
    sources: dict[str, Source] = {}
    for name, table in loaded.items():
        split = SPLIT_NAMES.get(name, name if len(loaded) > 1 else UNSPLIT)
        sources[name if split in sources else split] = dataset_source(f"{label} ({name})", table)
    if others := sources.keys() - {UNSPLIT, *SPLIT_NAMES.values()}:
        logger.warning(f"{label}: these splits are not read: {', '.join(sorted(others)):.200}.")
    return sources
