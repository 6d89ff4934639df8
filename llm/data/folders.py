"""Tells a folder's splits by the names in it, and names whatever is left unread."""

import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from llm.data.formats import SUFFIXES, suffix_of
from llm.errors import InputError
from llm.outputs.ledger import without_results

logger = logging.getLogger(__name__)

CATALOG = "dataset_info.json"
INDEX_CACHE = "index-cache"
# The key of a data set's only rows, which serve as whichever split is asked for.
WHOLE = "whole"
SPLIT_NAMES = {
    **{name: name for name in ("train", "test", "quant")},
    **dict.fromkeys(("dev", "validation", "valid", "val", "eval"), "dev"),
}
_SHARD = re.compile(r"[-_.]?\d+(-of-\d+(-\w+)?)?$")
# What lies beside data, and is not worth a warning.
_NO_DATA = re.compile(
    r"(\.|~\$).*|.*\.(md|py|sh)|(readme|licen[sc]e|_success)(\.txt)?|dataset_infos?\.json"
)


def split_paths(folder: Path) -> dict[str, list[Path]]:
    """Each split's files, or its subfolder."""
    entries = _entries(folder)
    files = [path for path in entries if _is_data(path)]
    groups = _group([p for p in entries if p.is_dir() or _is_data(p, ".txt")], SPLIT_NAMES.get)
    if not groups and folder / "data" in entries:  # as in a clone of a hub data set
        _warn_unread([path for path in entries if path.name != "data"])
        return split_paths(folder / "data")
    if not groups and (folder / CATALOG).is_file():
        raise InputError(f"{folder} has a {CATALOG}. Give it as dataset_dir, and set dataset.")
    if not groups and len(files) > 1:  # or `test_data.json` would be trained on
        groups = _group(files, _split_among_words)
    if not groups:
        return {WHOLE: data_files(folder)}

    paths = {}
    for split, by_pattern in groups.items():
        paths[split], *others = by_pattern.values()
        if others:
            raise InputError(
                f"{folder} has both {paths[split][0].name} and {others[0][0].name}. Keep one, or "
                "name the files in dataset and eval_dataset."
            )
    read = {path for some in paths.values() for path in some}
    _warn_unread([path for path in entries if path not in read])
    return paths


def data_files(folder: Path) -> list[Path]:
    entries = _entries(folder)
    _warn_unread([path for path in entries if not _is_data(path)])
    return [path for path in entries if _is_data(path)]


def corpus_files(folder: Path) -> list[Path]:
    """Its data and text files, and those of its subfolders."""
    entries = [path for path in _entries(folder) if path.name != INDEX_CACHE]
    _warn_unread([path for path in entries if not (path.is_dir() or _is_data(path, ".txt"))])
    nested = (file for path in entries if path.is_dir() for file in corpus_files(path))
    return [*(path for path in entries if _is_data(path, ".txt")), *nested]


def _entries(folder: Path) -> list[Path]:
    paths = without_results(folder.iterdir())  # a run's output_dir may be its data's folder
    return sorted(path for path in paths if not _NO_DATA.fullmatch(path.name.lower()))


def _is_data(path: Path, *more_suffixes: str) -> bool:
    return not path.is_dir() and suffix_of(path) in (*SUFFIXES, *more_suffixes)


def _group(
    paths: Sequence[Path], split_of: Callable[[str], str | None]
) -> dict[str, dict[str, list[Path]]]:
    """The paths by split, and then by name. Shards, which differ in a number, go together."""
    groups: dict[str, dict[str, list[Path]]] = {}
    for path in paths:
        stem = Path(path.name.lower().removesuffix(".gz")).stem
        if split := split_of(_SHARD.sub("", stem)):
            pattern = _SHARD.sub("*", stem) + path.name[len(stem) :]
            groups.setdefault(split, {}).setdefault(pattern, []).append(path)
    return groups


def _split_among_words(stem: str) -> str | None:
    return next(filter(None, map(SPLIT_NAMES.get, re.findall("[a-z]+", stem))), None)


def _warn_unread(paths: Sequence[Path]) -> None:
    if paths:
        names = ", ".join(path.name + "/" * path.is_dir() for path in paths)
        logger.warning(f"{paths[0].parent}: these are not read: {names:.200}.")
