"""Finds what a data set's name stands for: files, a folder, a saved data set or a hub's."""

import glob
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llm.arguments.paths import data_fault, locate, looks_like_hub
from llm.data.formats import SUFFIXES, read_rows, suffix_of
from llm.data.formats.arrow import typed_rows
from llm.data.formats.rows import Row
from llm.data.shapes import Spelling
from llm.errors import InputError, first_line

logger = logging.getLogger(__name__)

CATALOG = "dataset_info.json"
# The key of a data set's only rows, which serve as whichever split is asked for.
WHOLE = "whole"
_SPLITS = {
    **{name: name for name in ("train", "test", "quant")},
    **dict.fromkeys(("dev", "validation", "valid", "val", "eval"), "dev"),
}
_SHARD = re.compile(r"[-_.]?\d+(-of-\d+(-\w+)?)?$")


@dataclass(frozen=True)
class Source:
    """The rows of one split of one data set."""

    label: str
    files: tuple[Path, ...]
    # A data set of the `datasets` library. Its files, if it has any, are its Arrow files.
    table: Any = None
    spelling: Spelling = field(default_factory=Spelling)

    def rows(self, encoding: str | None) -> Iterator[Row]:
        readers = (
            (read_rows(path, encoding, self.spelling.is_header) for path in self.files)
            if self.table is None
            else [typed_rows(self.label, self.table)]
        )
        rows = ((file, row) for file, reader in enumerate(readers) for row in reader)
        for number, (file, row) in enumerate(rows):
            yield Row(row.line, row.content, row.item, file, number)

    def place(self, file: int, line: int, item: int) -> str:
        name = self.files[file] if self.table is None else self.label
        return f"{name}{f', line {line}' * bool(line)}{f', row {item}' * bool(item)}"


def find_sources(name: str, subset: str | None = None, lazy: bool = False) -> dict[str, Source]:
    """Each split that `name` has. `subset` is a hub data set's configuration."""
    if fault := data_fault(name):
        raise InputError(f"{name!r}: {fault}")
    path = locate(name)
    if looks_like_hub(name):
        return hub_sources(name, lazy, name=subset)
    if subset:
        if not (path / subset).is_dir():
            raise InputError(
                f"task_name = {subset!r} picks a hub data set's configuration or a subfolder, "
                f"and {name} has none of that name. Remove the key."
            )
        path /= subset
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        return _from_tables(str(path), _with_datasets(str(path), "load_from_disk", str(path)))
    if path.is_dir():
        return _folder(path)
    matches = [str(path)] if path.exists() else glob.glob(str(path), recursive=True)  # noqa: PTH207
    return {WHOLE: files_source(str(path), [Path(m) for m in matches if not Path(m).is_dir()])}


def files_source(label: str, files: Sequence[Path]) -> Source:
    if not files:
        raise InputError(f"{label} holds no data file. Those end in {', '.join(SUFFIXES)} or .gz.")
    if odd := [file for file in files if not file.is_file()]:
        raise InputError(f"{odd[0]} is no regular file, so it cannot be read twice. Save it first.")
    return Source(label if files[1:] else str(files[0]), tuple(sorted(files)))


def hub_sources(path: str, lazy: bool, /, **options: Any) -> dict[str, Source]:
    return _from_tables(path, _with_datasets(path, "load_dataset", path, streaming=lazy, **options))


def data_files(folder: Path) -> list[Path]:
    """The data files in a folder, with a warning about others that may hold rows."""
    files = _visible(folder)
    _warn_unread([file for file in files if suffix_of(file) == ".txt"])
    return [file for file in files if suffix_of(file) in SUFFIXES]


def _visible(folder: Path) -> list[Path]:
    paths = (path for path in folder.iterdir() if not path.name.startswith((".", "~$")))
    return sorted(path for path in paths if path.name != CATALOG)


def _folder(folder: Path) -> dict[str, Source]:
    groups: dict[str, dict[str, list[Path]]] = {}
    others = []
    for path in _visible(folder):
        if not path.is_dir() and suffix_of(path) not in (*SUFFIXES, ".txt"):
            continue
        stem = Path(path.name.lower().removesuffix(".gz")).stem
        if split := _SPLITS.get(_SHARD.sub("", stem)):
            # Shards of one split differ only in their numbers.
            pattern = _SHARD.sub("*", stem) + path.name[len(stem) :]
            groups.setdefault(split, {}).setdefault(pattern, []).append(path)
        elif not path.is_dir():
            others.append(path)
    if not groups:
        if (folder / CATALOG).is_file() and not (folder / "data").is_dir():
            raise InputError(f"{folder} has a {CATALOG}. Give it as dataset_dir, and set dataset.")
        if (folder / "data").is_dir():  # as in a clone of a hub data set
            _warn_unread(others)
            return _folder(folder / "data")
        return {WHOLE: files_source(str(folder), data_files(folder))}

    _warn_unread(others)
    sources = {}
    for split, by_pattern in groups.items():
        (pattern, paths), *rest = by_pattern.items()
        if rest:
            raise InputError(
                f"{folder} has both {paths[0].name} and {rest[0][1][0].name}. Keep one, or name "
                "the files in dataset and eval_dataset."
            )
        files = [file for path in paths for file in (data_files(path) if path.is_dir() else [path])]
        sources[split] = files_source(str(folder / pattern if paths[1:] else paths[0]), files)
    return sources


def _warn_unread(files: Sequence[Path]) -> None:
    if files:
        names = ", ".join(file.name for file in files)
        logger.warning(f"{files[0].parent}: these files are not read: {names:.200}.")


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
        way_out = (
            "Check that save_to_disk finished"
            if function == "load_from_disk"
            else "It is no path here. Check the name and the network; a gated data set needs "
            "`hf auth login`"
        )
        raise InputError(f"Cannot load {what}: {first_line(error)}. {way_out}.") from None


def _from_tables(label: str, loaded: Any) -> dict[str, Source]:
    def source(name: str, table: Any) -> Source:
        files = tuple(Path(entry["filename"]) for entry in getattr(table, "cache_files", ()))
        return Source(name, files, table.with_format(None))

    if not isinstance(loaded, dict):
        return {WHOLE: source(label, loaded)}
    sources: dict[str, Source] = {}
    for name, table in loaded.items():
        split = _SPLITS.get(name, name if len(loaded) > 1 else WHOLE)
        sources[name if split in sources else split] = source(f"{label} ({name})", table)
    return sources
