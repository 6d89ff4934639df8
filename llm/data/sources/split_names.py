"""Tells which split a file belongs to, from its name and the names around it."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from llm.data.formats import SUFFIXES, suffix_of
from llm.errors import InputError

# The key of a data set's only rows, which serve as whichever split is asked for.
UNSPLIT = "whole"
HELD_OUT = ("dev", "test")
SPLIT_NAMES = {
    **{name: name for name in ("train", "test", "quant")},
    **dict.fromkeys(("dev", "validation", "valid", "val", "eval"), "dev"),
}
_WORDS = SPLIT_NAMES | {"training": "train", "testing": "test", "evaluation": "dev"}
_PART_NUMBER = re.compile(r"([-_. ]?(part|shard|chunk|batch))?[-_. ]?\d+(-of-\d+(-\w+)?)?$")
_INDEXED = re.compile(r"_[^_]+_document$")


def stem_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).stem


def base_name(path: Path) -> str:
    """What the parts of one split share: `train` for `train_part2.jsonl`."""
    return _PART_NUMBER.sub("", _INDEXED.sub("", stem_of(path)))


def named_split(path: Path) -> str | None:
    """The split that the whole name stands for, as with `train.json` or `valid_2.csv`."""
    return SPLIT_NAMES.get(base_name(path))


def mentioned_split(path: Path) -> str | None:
    """The split that its name has a word for, as `test_data.json` has, if there is just one."""
    splits = _mentions(path)
    return splits.pop() if len(splits) == 1 else None


def group_by_split(files: Sequence[Path]) -> dict[str, list[Path]]:
    """Keeps the dev and test files apart from the others, which are then `train`.

    Files that are all for training, or all held out, stay together as one unsplit data set.
    """
    if len(files) < 2:
        return {UNSPLIT: list(files)}
    root = Path(os.path.commonpath([file.absolute() for file in files]))
    # Names that a held-out file may be the counterpart of: `wiki` and `wiki_train` of `wiki_test`.
    training = {_other_words(file) for file in files if _mentions(file) <= {"train"}}
    has_train = any(_mentions(file) == {"train"} for file in files)
    groups: dict[str, list[Path]] = {}
    unclear = []
    for file in files:
        folders = map(Path, file.absolute().relative_to(root).parts[:-1])
        split = next(filter(None, map(named_split, [file, *reversed(list(folders))])), None)
        if not split and _mentions(file).intersection(HELD_OUT):
            is_rows = suffix_of(file) in SUFFIXES  # `how_to_test.md` is just a document
            if _other_words(file) in training or (is_rows and has_train):
                split = mentioned_split(file)
            if is_rows and not split:
                unclear.append(file)
        groups.setdefault(split if split in HELD_OUT else "train", []).append(file)
    if len(groups.get("train", ())) == len(unclear):
        return {UNSPLIT: list(files)}
    if unclear:
        raise InputError(
            f"{unclear[0]} may be held out, by its name, or be training data like the files "
            "beside it. Rename it, or name the files one by one."
        )
    return groups if len(groups) > 1 else {UNSPLIT: list(files)}


def _words(path: Path) -> list[str]:
    return re.findall(r"[^\W\d_]+", base_name(path))


def _mentions(path: Path) -> set[str]:
    return {_WORDS[word] for word in _words(path) if word in _WORDS}


def _other_words(path: Path) -> tuple[str, ...]:
    return tuple(word for word in _words(path) if word not in _WORDS)
