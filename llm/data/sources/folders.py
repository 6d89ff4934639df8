"""Finds the data files of a folder. One that would be left out is an error."""

import itertools
import logging
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from llm.data.formats import SUFFIXES, read_rows, suffix_of
from llm.data.formats.json_text import record_of
from llm.data.formats.rows import RowError, SkippedLine
from llm.data.formats.tables import HeaderTest, NoHeaderError
from llm.data.schemas.messages import normalize_key
from llm.data.schemas.row_schema import RowSchema
from llm.data.sources.split_names import (
    HELD_OUT,
    UNSPLIT,
    base_name,
    group_by_split,
    mentioned_split,
    named_split,
    stem_of,
)
from llm.errors import InputError
from llm.outputs.inventory import without_results

logger = logging.getLogger(__name__)

CATALOG = "dataset_info.json"
INDEX_CACHE = "index-cache"
# In a corpus, each file of markup is one document. Plain text is cut at its blank lines.
MARKUP_SUFFIXES = (".md", ".markdown", ".rst", ".tex")
PLAIN_SUFFIXES = (".txt", ".text", ".raw", ".tokens")
_UNREADABLE_ROWS = (".zst", ".xz", ".bz2", ".xlsx", ".xls", ".arrow")
_UNREADABLE_TEXT = (".pdf", ".doc", ".docx", ".odt", ".rtf", ".epub", ".htm", ".html", ".xml")
# Files that commonly sit next to data, and need no warning.
_NO_DATA = re.compile(
    r"(\.|~\$).*|(readme|licen[sc]e|_success)(\.(txt|md|rst))?|dataset_infos?\.json"
    rf"|{INDEX_CACHE}|__pycache__|.*_document\.(bin|idx|meta)"
)
_PROBED_ROWS = 5


def split_paths(folder: Path, named: Collection[Path] = ()) -> dict[str, list[Path]]:
    """Each split's files, or its subfolder. `named` are paths that other arguments read."""
    entries = _entries(folder)
    files = [path for path in entries if _is_data(path)]
    groups = _group([p for p in entries if p.is_dir() or _is_data(p, ".txt")], named_split)
    if not groups and folder / "data" in entries:  # as in a clone of a hub data set
        inside = split_paths(folder / "data", named)
        rest = [path for path in entries if path.name != "data"]
        _check_unread(rest, list(itertools.chain(*inside.values())), named)
        return inside
    if not groups and (folder / CATALOG).is_file():
        raise InputError(f"{folder} has a {CATALOG}. Give it as dataset_dir, and set dataset.")
    if groups or len(files) > 1:  # the only file is the data, whatever its name
        others = [file for file in files if not named_split(file) and not _is_named(file, named)]
        if groups and others:  # `test_results.json` is not the test split
            is_row = _row_test(next(iter(groups.values()))[0])
            others = [file for file in others if _holds_rows(file, is_row)]
        groups = _group(others, mentioned_split) | groups
    if not groups:
        return {UNSPLIT: data_files(folder, named)}

    for first, *others in groups.values():
        kind = base_name(first), suffix_of(first)
        if odd := [path for path in others if (base_name(path), suffix_of(path)) != kind]:
            raise InputError(
                f"{folder} has both {first.name} and {odd[0].name}. Keep one, or name the files "
                "in dataset and eval_dataset."
            )
    read = list(itertools.chain(*groups.values()))
    _check_unread([path for path in entries if path not in read], read, named)
    return groups


def data_files(folder: Path, named: Collection[Path] = ()) -> list[Path]:
    entries = _entries(folder)
    files = [path for path in entries if _is_data(path)]
    _check_unread([path for path in entries if not _is_data(path)], files, named)
    return files


def corpus_splits(folder: Path) -> dict[str, list[Path]]:
    """Its files of rows and of text, and those of its subfolders."""
    files = list(_files_in(folder))
    read = [file for file in files if is_corpus_file(file)]
    unread = [file for file in files if not is_corpus_file(file)]
    lost = _without_readable_copy(unread, read, (*_UNREADABLE_ROWS, *_UNREADABLE_TEXT))
    if read and lost:
        raise InputError(
            f"{_listed(lost, folder)} cannot be read, and would be left out of the corpus. Convert "
            "such files to text or JSON Lines, move them away, or name the others with a glob."
        )
    if unread:
        logger.warning(f"{_listed(unread, folder)}: not read, since they are not text or rows.")
    return group_by_split(read)


def text_files(folder: Path) -> list[Path]:
    """The files directly in the folder that hold training text. Configs are left out."""
    files = [file for file in _entries(folder) if is_corpus_file(file)]
    files = [f for f in files if suffix_of(f) != ".json" or _holds_rows(f, RowSchema().is_header)]
    return [file for file in files if mentioned_split(file) not in HELD_OUT]


def is_corpus_file(path: Path) -> bool:
    return _is_data(path, *PLAIN_SUFFIXES, *MARKUP_SUFFIXES)


def _entries(folder: Path) -> list[Path]:
    paths = without_results(folder.iterdir())  # a run's output_dir may be its data's folder
    return sorted(path for path in paths if not _NO_DATA.fullmatch(path.name.lower()))


def _files_in(path: Path, depth: int = 32) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    elif depth:
        for entry in _entries(path):
            yield from _files_in(entry, depth - 1)


def _is_data(path: Path, *more_suffixes: str) -> bool:
    return suffix_of(path) in (*SUFFIXES, *more_suffixes) and not path.is_dir()


def _is_named(path: Path, named: Collection[Path]) -> bool:
    return any(path.resolve().is_relative_to(each.resolve()) for each in named)


def _group(paths: Sequence[Path], split_of: Callable[[Path], str | None]) -> dict[str, list[Path]]:
    groups: dict[str, list[Path]] = {}
    for path in paths:
        if split := split_of(path):
            groups.setdefault(split, []).append(path)
    return groups


def _check_unread(unread: Sequence[Path], read: Sequence[Path], named: Collection[Path]) -> None:
    """Raises if an unread file holds rows. A config or a table of labels only gets a warning."""
    unread = [path for path in unread if not _is_named(path, named)]
    if not (unread and read):
        return
    is_row = _row_test(read[0])
    lost = _without_readable_copy(unread, read, _UNREADABLE_ROWS)
    for path in unread:
        with suppress(PermissionError):
            files = (file for file in _files_in(path, depth=2) if not _is_named(file, named))
            if any(_is_data(file, ".txt") and _holds_rows(file, is_row) for file in files):
                lost.append(path)
    folder = unread[0].parent
    if lost:
        raise InputError(
            f"{_listed(lost, folder)} would be left out. To use all the data, number a split's "
            "files, as in train_2.jsonl, or give a glob. To use a part, name its files in dataset "
            "and eval_dataset, or move the others away."
        )
    if others := [path for path in unread if path.suffix not in (".md", ".py", ".sh")]:
        logger.warning(f"{_listed(others, folder)}: not read, since they hold no rows to learn.")


def _without_readable_copy(
    unread: Sequence[Path], read: Sequence[Path], suffixes: Sequence[str]
) -> list[Path]:
    """Unreadable files, except those like `train.xls` whose content `train.csv` presumably has."""
    names = {name for path in read for name in (stem_of(path), path.name.lower())}
    return [path for path in unread if suffix_of(path) in suffixes and stem_of(path) not in names]


def _row_test(split: Path) -> HeaderTest:
    """Whether keys are those of a known shape, or the same as the rows of `split` have."""
    sample = next((file for file in _files_in(split) if _is_data(file, ".txt")), None)
    own: set[str] = set()
    with suppress(InputError):
        own = set(map(normalize_key, next(_first_keys(sample, bool), ()))) if sample else own

    def is_row(names: Sequence[str]) -> bool:
        shared = own & {normalize_key(name[:200]) for name in names}
        return RowSchema().is_header(names) or 3 * len(shared) > 2 * len(own)

    return is_row


def _holds_rows(file: Path, is_row: HeaderTest) -> bool:
    try:
        return file.is_file() and any(map(is_row, _first_keys(file, is_row)))
    except NoHeaderError:
        return False
    except InputError:  # it may well be data, in another encoding or damaged
        return suffix_of(file) not in (".txt", ".json")


def _first_keys(file: Path, is_header: HeaderTest) -> Iterator[list[str]]:
    for row in itertools.islice(read_rows(file, None, is_header), _PROBED_ROWS):
        with suppress(RowError):
            record = None if isinstance(row.content, SkippedLine) else record_of(row.content)
            if isinstance(record, dict):
                yield list(record)


def _listed(paths: Sequence[Path], folder: Path) -> str:
    names = ", ".join(f"{path.relative_to(folder)}{'/' if path.is_dir() else ''}" for path in paths)
    return f"In {folder}, {names:.200}"
