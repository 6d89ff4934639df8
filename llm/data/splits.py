"""Finds a data set's splits, and tokenizes them with an account of every row."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from llm.arguments import DataArgument
from llm.arguments.paths import locate
from llm.data.encoding import ChatEncoder, PlainEncoder
from llm.data.examples import Examples
from llm.data.records import RowError, parse_row, read_lines
from llm.data.templates import set_chat_template
from llm.errors import Faults, InputError

logger = logging.getLogger(__name__)

_ASKED_BY = {"train": "do_train", "dev": "do_eval", "test": "do_predict"}
_MOST_FAULTS = 10
_NO_ROOM = "no room for a reply in max_length"


def load_splits(
    args: DataArgument, tokenizer: Any, splits: Sequence[str] | None = None
) -> dict[str, Examples]:
    """Tokenizes the named splits of `train`, `dev` and `test`; by default, those that exist.

    The tokenizer is given the template that `args.chat_template` chooses.
    """
    if not args.dataset_name_or_path:
        raise InputError("dataset_name_or_path is required.")
    source = locate(args.dataset_name_or_path)
    if not source.exists():
        raise InputError(f"dataset_name_or_path = {str(source)!r}: no such file or folder.")
    files = _split_files(source, splits or ["train"])
    set_chat_template(tokenizer, args.chat_template)
    encoder = (ChatEncoder if tokenizer.chat_template else PlainEncoder)(tokenizer, args)

    faults = Faults()
    loaded = {}
    for split in (files or ["train"]) if splits is None else splits:
        if split in files:
            with faults.gather():
                loaded[split] = _load(files[split], encoder, args)
        else:
            faults.append(
                f"There is no {split}.json in {source}. Give a folder that has one, or pass "
                f"--{_ASKED_BY[split]} false."
                if source.is_dir()
                else f"{source} is one file, so there is no {split} split. Give a folder with "
                f"train.json and {split}.json, or pass --{_ASKED_BY[split]} false."
            )
    faults.raise_any()
    return loaded


def _split_files(source: Path, wanted: Sequence[str]) -> dict[str, Path]:
    if not source.is_dir():
        # A lone file is the training data or, in a run that does not train, what is scored.
        return {wanted[0]: source}
    files = {}
    for split in _ASKED_BY:
        found = [path for end in ("json", "jsonl") if (path := source / f"{split}.{end}").is_file()]
        if len(found) > 1:
            raise InputError(f"{source} has both {split}.json and {split}.jsonl. Keep one.")
        if found:
            files[split] = found[0]
    return files


def _load(path: Path, encoder: ChatEncoder | PlainEncoder, args: DataArgument) -> Examples:
    examples, faults = Examples(args), Faults()
    unread: set[str] = set()
    dropped_lines = []
    lines = tqdm(read_lines(path), path.name, unit=" rows", delay=3, leave=False, disable=None)
    for number, line in lines:
        try:
            row = parse_row(line)
            encoded = encoder(row)
        except RowError as error:
            faults.append(f"{path}, line {number}: {error}.")
            if len(faults) == _MOST_FAULTS:
                raise InputError(*faults, f"{path} was not read past line {number}.") from None
            continue
        unread |= row.unread_keys | encoded.unread_keys
        if examples.add_row(encoded.sequences, _NO_ROOM):
            examples.rows["truncated"] += encoded.truncated
        else:
            dropped_lines.append(number)
    faults.raise_any()
    if not examples.rows["read"]:
        raise InputError(f"{path} has no rows.")
    if not len(examples):
        raise InputError(
            f"No row of {path} has room for its reply in max_length = {args.max_length}. "
            "Raise max_length above src_length, and above the system prompt's length."
        )
    examples.fallbacks = sorted(encoder.fallbacks)
    _report(path, examples, dropped_lines, unread)
    return examples


def _report(path: Path, examples: Examples, dropped_lines: list[int], unread: set[str]) -> None:
    counts = examples.summary()
    logger.info(
        f"{path}: {counts['rows_read']:,} rows read, {counts['rows_kept']:,} kept; "
        f"{counts['tokens']:,} tokens, {counts['supervised_tokens']:,} of them supervised"
    )
    if counts["rows_truncated"]:
        logger.warning(
            f"{path}: {counts['rows_truncated']:,} rows were cut to src_length or max_length."
        )
    if dropped_lines:
        lines = ", ".join(map(str, dropped_lines[:10])) + (", ..." if dropped_lines[10:] else "")
        logger.warning(f"{path}: {len(dropped_lines):,} rows dropped, {_NO_ROOM}: lines {lines}.")
    if unread:
        logger.warning(f"{path}: these keys are not read: {', '.join(sorted(unread)):.200}.")
