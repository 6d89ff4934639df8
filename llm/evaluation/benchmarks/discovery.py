"""Finds a benchmark's files, and infers each one's split and subject from its path."""

import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from llm.arguments import TaskArgument
from llm.arguments.paths import resolve_path
from llm.data.formats import SUFFIXES, suffix_of
from llm.errors import InputError
from llm.evaluation.benchmarks.tasks import Task
from llm.outputs.inventory import without_results

logger = logging.getLogger(__name__)

# Each split's files, by subject.
Files = dict[str, dict[str, list[Path]]]

SPLITS = {
    "test": "test",
    "dev": "dev",
    "train": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
}
TEXT_SUFFIXES = (".txt", ".raw", ".tokens", *SUFFIXES)
_SPLIT_WORD = re.compile(rf"(?:^|[-_. ])({'|'.join(SPLITS)})(?=$|[-_. ])", re.IGNORECASE)
_SHARD = re.compile(r"-\d+-of-\d+(-\w+)?$")
_NOT_DATA = re.compile(
    r"[._~].*|(readme|licen[sc]e)(\.txt)?|(subject_mapping|dataset_infos?)\.json"
)
_FOLDERS = {"ppl": "wikitext|ppl", "arc": "(ai2.)?arc", "ceval": "c.?eval"}
_DUPLICATE_SUBJECTS = {"all", "socratic"}


def path_for(task: str, args: TaskArgument) -> Path | None:
    tasks, paths = args.task or [], args.data_path
    if not paths:
        return None
    if len(paths) > 1:
        return resolve_path(paths[tasks.index(task)])
    root, pattern = resolve_path(paths[0]), rf"({_FOLDERS.get(task, task)})\b.*"
    inside = sorted(path for path in root.iterdir() if path.is_dir()) if root.is_dir() else []
    named = [path for path in inside if re.fullmatch(pattern, path.name, re.IGNORECASE)]
    if len(named) == 1 and not re.search("easy|challenge", named[0].name, re.IGNORECASE):
        return named[0]
    if len(tasks) > 1:
        raise InputError(
            f"data_path = {paths[0]!r} needs exactly one folder named {task}. Give a path "
            "for each task."
        )
    return root


def find_files(path: Path, suffixes: Sequence[str] = SUFFIXES) -> Files:
    """A file, or those of a folder and of the folders in it."""
    if (path / "data").is_dir() and not any(_walk(path, suffixes, depth=1)):
        path /= "data"
    found: Files = {}
    for file in sorted(_walk(path, suffixes, depth=2)) if path.is_dir() else [path]:
        split, subject = _split_and_subject(file)
        found.setdefault(split, {}).setdefault(subject, []).append(file)
    return found


def without_copies(by_subject: dict[str, list[Path]]) -> dict[str, list[Path]]:
    """Leaves out files that repeat the questions: all in one, reworded, or CSV beside JSON."""
    kept = {}
    for subject, files in by_subject.items():
        tables = [file for file in files if suffix_of(file) == ".csv"]
        if subject not in _DUPLICATE_SUBJECTS or by_subject.keys() <= _DUPLICATE_SUBJECTS:
            kept[subject] = [file for file in files if file not in tables] or tables
    if skipped := [
        f.name for s, files in by_subject.items() for f in files if f not in kept.get(s, ())
    ]:
        logger.info(f"These repeat other files, and are not read: {', '.join(skipped):.200}.")
    return kept


def choose_split(path: Path, found: Files, task: Task) -> str:
    split = next((split for split in task.splits if split in found), None)
    if split is None:
        raise InputError(f"{path} holds no data file to score. Name the file, or its folder.")
    if split and "" in found:
        names = ", ".join(file.name for files in found[""].values() for file in files)
        if task.name == "choice":  # a benchmark's split is defined, but these are the user's own
            raise InputError(
                f"{path} has a {split} split, so {names:.200} would not be scored. Name one file, "
                f"or put {split} in their names."
            )
        logger.warning(f"{path}: these files name no split, and are not read: {names:.200}.")
    return split


def files_around(path: Path) -> Files:
    """Where the shots may be: in the folder above a split's, or else beside the scored files."""
    folder = (path if path.is_dir() else path.parent).absolute()
    if folder.name.lower() not in SPLITS:
        return find_files(folder)
    beside = (each for each in sorted(folder.parent.iterdir()) if each.name.lower() in SPLITS)
    return {k: v for each in beside for k, v in find_files(each).items()}


def _walk(folder: Path, suffixes: Sequence[str], depth: int) -> Iterator[Path]:
    for path in without_results(folder.iterdir()):
        if _NOT_DATA.fullmatch(path.name.lower()):
            continue
        if path.is_dir() and depth > 1:
            yield from _walk(path, suffixes, depth - 1)
        elif not path.is_dir() and suffix_of(path) in suffixes:
            yield path


def _split_and_subject(file: Path) -> tuple[str, str]:
    stem, folder = _SHARD.sub("", Path(file.name.removesuffix(".gz")).stem), file.absolute().parent
    split = SPLITS.get(folder.name.lower())
    for word in reversed(list(_SPLIT_WORD.finditer(stem))):
        if split in (None, SPLITS[word[1].lower()]):
            rest = (stem[: word.start()] + stem[word.end() :]).strip("-_. ")
            return SPLITS[word[1].lower()], rest or (folder.parent if split else folder).name
    return split or "", stem
