"""Finds the data files of a folder. One that would be left out is an error."""

import itertools
import logging
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from llm.data.formats import SUFFIXES, read_rows, suffix_of
from llm.data.formats.documents import MARKUP_SUFFIXES, PLAIN_SUFFIXES, is_prose
from llm.data.formats.excel import EXCEL_SUFFIXES
from llm.data.formats.json_text import record_of
from llm.data.formats.rows import RowError, SkippedLine
from llm.data.formats.tables import HeaderTest, NoHeaderError
from llm.data.schemas.row_schema import RowSchema
from llm.data.schemas.values import normalize_key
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
from llm.outputs.inventory import read_inventory, without_results

logger = logging.getLogger(__name__)

CATALOG = "dataset_info.json"
INDEX_CACHE = "index-cache"

_UNREADABLE_ROWS = (".zst", ".xz", ".bz2", ".xls", ".arrow")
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


def corpus_splits(folder: Path, keys: Sequence[str] = ("text",)) -> dict[str, list[Path]]:
    """Its files of text and of rows, and those of its subfolders. Rows have the `keys`."""
    files = list(_files_in(folder))
    if any(suffix_of(file) in MARKUP_SUFFIXES for file in files):  # then a README is a page too
        files = list(_files_in(folder, with_readmes=True))
    has_documents = any(map(is_document_file, files))
    read = [f for f in files if is_corpus_file(f) and not (has_documents and _is_config(f, keys))]
    unread = sorted({*files} - {*read})
    lost = _without_readable_copy(unread, read, (*_UNREADABLE_ROWS, *_UNREADABLE_TEXT))
    if read and lost:
        raise InputError(
            f"{_listed(lost, folder)} cannot be read, and would be left out of the corpus. Convert "
            "such files to text or JSON Lines, move them away, or name the others with a glob."
        )
    if unread:
        logger.warning(f"{_listed(unread, folder)}: not read, since they are not text or rows.")
    return group_by_split(read)


def is_document_folder(folder: Path, encoding: str | None) -> bool:
    """Whether it holds running text, a document to a file, and no rows."""
    if (folder / "quant.txt").is_file():  # a split that a corpus does not have
        return False
    has_documents = False
    for file in _files_in(folder):
        if is_document_file(file) and is_prose(file, encoding, RowSchema().is_header):
            has_documents = True
        elif is_corpus_file(file) and not _is_config(file, ["text"]):
            return False
    return has_documents


def is_document_file(path: Path) -> bool:
    return suffix_of(path) in (*PLAIN_SUFFIXES, *MARKUP_SUFFIXES)


def _is_config(file: Path, keys: Sequence[str]) -> bool:
    """A JSON file with one object and no text, as a documentation site has beside its pages."""
    if file.suffix != ".json":
        return False
    try:
        found = list(_first_keys(file, bool))
    except InputError:
        return False
    names = {normalize_key(name) for each in found for name in each}
    has_text = names.intersection(map(normalize_key, keys)) or RowSchema().is_header([*names])
    return len(found) == 1 and not has_text


def text_files(folder: Path) -> list[Path]:
    """The files directly in the folder that hold training text. Configs are left out."""
    files = [file for file in _entries(folder) if is_corpus_file(file)]
    files = [f for f in files if suffix_of(f) != ".json" or _holds_rows(f, RowSchema().is_header)]
    return [file for file in files if mentioned_split(file) not in HELD_OUT]


def is_corpus_file(path: Path) -> bool:
    return _is_data(path, *PLAIN_SUFFIXES, *MARKUP_SUFFIXES)


def _entries(folder: Path, with_readmes: bool = False) -> list[Path]:
    paths = sorted(without_results(folder.iterdir()))  # output_dir may be the data's folder
    if not paths and (saved := read_inventory(folder)).command == "tokenize":  # its result is data
        paths = sorted({(folder / name).parent for name in saved.files})
    names = {path.name.lower() for path in paths}
    readmes = {"readme.md", "readme.rst"} if with_readmes else set()
    # `train.xlsx` beside `train.csv` is what that was exported from.
    exported = {
        Path(name).stem for name in names if name.endswith((".csv", ".tsv", ".jsonl", ".json"))
    }
    return [
        path
        for path in paths
        if path.name.lower() in readmes or not _NO_DATA.fullmatch(path.name.lower())
        if not (suffix_of(path) in EXCEL_SUFFIXES and stem_of(path) in exported)
    ]


def _files_in(path: Path, depth: int = 32, with_readmes: bool = False) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    elif depth:
        for entry in _entries(path, with_readmes):
            yield from _files_in(entry, depth - 1, with_readmes)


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
