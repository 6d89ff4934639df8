"""Finds what a data set's name stands for: files, a folder, a saved data set or a hub's."""

import logging
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llm.arguments.paths import looks_like_hub, resolve_path
from llm.data.formats import SUFFIXES, read_rows
from llm.data.formats.arrow import dataset_rows
from llm.data.formats.rows import Row, SkippedLine
from llm.data.schemas.row_schema import RowSchema
from llm.data.sources.folders import data_files, split_paths
from llm.data.sources.split_names import SPLIT_NAMES, UNSPLIT, group_by_split
from llm.errors import InputError, first_line
from llm.outputs.inventory import find_matches

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    """The rows of one split of one data set."""

    label: str
    files: tuple[Path, ...]
    # A data set of the `datasets` library. Its files, if it has any, are its Arrow files.
    table: Any = None
    schema: RowSchema = field(default_factory=RowSchema)
    # The first rows that are used, if not all.
    limit: int | None = None

    def rows(self, encoding: str | None) -> Iterator[Row]:
        readers = (
            (read_rows(path, encoding, self.schema.is_header) for path in self.files)
            if self.table is None
            else [dataset_rows(self.label, self.table)]
        )
        rows = ((file, row) for file, reader in enumerate(readers) for row in reader)
        for number, (file, row) in enumerate(rows):
            yield Row(row.line, row.content, row.item, file, number)

    def place(self, file: int, line: int, item: int) -> str:
        name = self.files[file] if self.table is None else self.label
        return str(name) + (f", line {line}" if line else "") + (f", row {item}" if item else "")


def first_rows(rows: Iterator[Row], count: int) -> Iterator[Row]:
    """Takes `count` rows, and any skipped lines between them."""
    while count and (row := next(rows, None)):
        count -= not isinstance(row.content, SkippedLine)
        yield row


def find_sources(
    name: str, subset: str | None = None, lazy: bool = False, named: Collection[Path] = ()
) -> dict[str, Source]:
    """Each split that `name` has.

    `subset` is a hub data set's configuration, and `named` the paths that other arguments read.
    """
    path = resolve_path(name)
    if looks_like_hub(name):
        return hub_sources(name, lazy, name=subset)
    if subset:
        if not (path / subset).is_dir():
            raise InputError(
                f"task_name = {subset!r} picks a hub data set's configuration or a subfolder, "
                f"and {name} has none of that name. Remove the key."
            )
        path /= subset
    if is_saved_dataset(path):
        return _saved(path)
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


def hub_sources(path: str, lazy: bool, /, **options: Any) -> dict[str, Source]:
    loaded = _with_datasets(path, "load_dataset", path, streaming=lazy, **options)
    return _from_tables(f"{path} ({options['split']})" if "split" in options else path, loaded)


def _saved(path: Path) -> dict[str, Source]:
    return _from_tables(str(path), _with_datasets(str(path), "load_from_disk", str(path)))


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


def _with_datasets(what: str, function: str, /, *args: Any, **options: Any) -> Any:
    try:
        import datasets
    except ImportError:
        raise InputError(f"Reading {what} needs `pip install datasets`.") from None
    try:
        return getattr(datasets, function)(*args, **options)
    except Exception as error:  # the hub, Arrow and the file systems share no base class
        if "Config name is missing" in str(error) or "BuilderConfig" in str(error):
            choices = "".join(re.findall(r"\[.*?\]", str(error))[:1])
            raise InputError(f"{what} needs a task_name out of {choices:.300}.") from None
        if str(error).startswith("Bad split") and options.get("streaming"):
            raise InputError(
                f"{what}: {first_line(error)}. lazy takes only a whole split."
            ) from None
        advice = (
            "Check that save_to_disk finished"
            if function == "load_from_disk"
            else "No such path exists. Check the name and the network; a gated data set "
            "needs `hf auth login`"
        )
        cause = "the hub did not give it" if "Hub either" in str(error) else first_line(error)
        raise InputError(f"Cannot load {what}: {cause}. {advice}.") from None


def _from_tables(label: str, loaded: Any) -> dict[str, Source]:
    def source(name: str, table: Any) -> Source:
        files = tuple(Path(entry["filename"]) for entry in getattr(table, "cache_files", ()))
        return Source(name, files, table.with_format(None))

    if not isinstance(loaded, dict):
        return {UNSPLIT: source(label, loaded)}
    sources: dict[str, Source] = {}
    for name, table in loaded.items():
        split = SPLIT_NAMES.get(name, name if len(loaded) > 1 else UNSPLIT)
        sources[name if split in sources else split] = source(f"{label} ({name})", table)
    if others := sources.keys() - {UNSPLIT, *SPLIT_NAMES.values()}:
        logger.warning(f"{label}: these splits are not read: {', '.join(sorted(others)):.200}.")
    return sources
