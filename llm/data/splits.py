"""Loads a run's splits."""

import copy
import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from llm.arguments import DataArgument
from llm.arguments.stages import STAGES
from llm.data import mixing, text_windows
from llm.data.cache import load_tokens
from llm.data.chat.base_templates import choose_template, with_saved_prompt_settings
from llm.data.chat.tokenizer_records import copy_tokenizer
from llm.data.examples import DatasetPart, Examples
from llm.data.overlap import remove_train_overlap
from llm.data.preference.prompts import PromptSchema
from llm.data.preference.rows import schema_for
from llm.data.schemas.saved_columns import save_columns
from llm.data.sources.selection import SPLITS, SelectedSource, select_sources
from llm.data.stream import Stream
from llm.data.token_blocks import RowTokenizer
from llm.errors import Faults, InputError

logger = logging.getLogger(__name__)


def load_splits(
    args: DataArgument,
    tokenizer: Any,
    splits: Sequence[str] | None = None,
    *,
    data: Any = None,
    positions: int | None = None,
    stage: str = "sft",
) -> dict[str, Any]:
    """`Examples` for the named splits of `train`, `dev` and `test`; by default, those that exist.

    `data` gives the rows in memory, in place of `dataset_name_or_path`: a DataFrame, a
    `datasets.Dataset` or a list, or a dict of those by split.

    The tokenizer is not changed. Each split has its own copy, as `tokenizer`, with the template
    that the arguments choose, and the trainer saves that one. With `args.lazy`, the train
    split is a stream, which only the trainer reads. `positions` is the model's context length. It
    limits a row unless `max_length` is set. By default it is the tokenizer's `model_max_length`.
    `stage` is the trainer's, and says whether rows are conversations, pairs, ratings or prompts.
    """
    tokenizer = copy_tokenizer(tokenizer)
    loaded = read_splits(args, tokenizer, splits, data=data, positions=positions, stage=stage)
    for split in loaded.values():
        split.tokenizer = tokenizer
    return loaded


def read_splits(
    args: DataArgument,
    tokenizer: Any,
    splits: Sequence[str] | None,
    *,
    data: Any = None,
    positions: int | None = None,
    stage: str = "sft",
    calibrates: bool = False,
    allow_running_text: bool = False,
) -> dict[str, Any]:
    """`load_splits` for a command, which owns its tokenizer: the template is put on that one.

    With `calibrates`, the train split is calibration data. With `allow_running_text`, a `.txt` file
    of running text is cut into windows.
    """
    args, faults = with_saved_prompt_settings(args, tokenizer), Faults()
    picks = row_tokenizer = None
    with faults.gather():
        picks = _for_stage(select_sources(args, splits, faults, calibrates, data), stage)
    with faults.gather():
        choose_template(args, tokenizer)
        row_tokenizer = RowTokenizer(tokenizer, args, positions)
    if picks is None or row_tokenizer is None:
        raise InputError(*faults)

    if "train" in (splits or SPLITS) and not calibrates:
        save_columns(tokenizer, [pick.source.schema for pick in picks["train"]])
    loaded: dict[str, Any] = {}
    if args.lazy and picks["train"]:
        with faults.gather():
            loaded["train"] = Stream(row_tokenizer, picks["train"], picks["general"])
    readers = dict.fromkeys(picks, row_tokenizer)
    if calibrates and not args.long_rows:  # nothing is learned, so a truncated row is useful too
        truncating = copy.copy(args)
        truncating.long_rows = "truncate"
        readers |= dict.fromkeys(
            ("train", "general"), RowTokenizer(tokenizer, truncating, positions)
        )
    streamed = ("train", "general") if args.lazy else ()
    parts = {
        role: []
        if role in streamed
        else _load(readers[role], picks[role], faults, allow_running_text)
        for role in ("train", "general", "dev", "test")
    }
    faults.raise_any()
    for role, found in parts.items():
        is_trained = role in ("train", "general") and "train" in (splits or SPLITS)
        for part, pick in zip(found, picks[role], strict=False):  # a stream has no parts
            readers[role].check(part.block.account, pick.source.label, is_trained)

    for split in ("dev", "test"):
        pairs = zip(parts[split], picks[split], strict=True)
        parts[split] = [
            mixing.sample_rows(p, pick.samples) if pick.samples else p for p, pick in pairs
        ]
    parts["dev"] += loaded["train"].held_out if loaded else _hold_out(args, picks, parts["train"])
    wanted, day = splits or SPLITS, row_tokenizer.encoder.day
    if parts["train"] and "train" in wanted:
        samples = [pick.samples for pick in picks["train"] + picks["general"]]
        parts["train"] = mixing.blend(args, parts["train"], parts["general"], samples)
    remove_train_overlap(args, picks, parts, loaded.get("train"), splits or (), calibrates)
    loaded |= {split: Examples(args, parts[split], day) for split in wanted if parts[split]}
    loaded = {split: loaded[split] for split in wanted if split in loaded}
    if args.plain_text_prompts and STAGES[stage].rows == "conversations":
        logger.warning(f"plain_text_prompts does not apply here: stage is {stage}.")
    if args.template_date and not day:
        logger.warning("template_date does not apply here: the chat template writes no date.")
    if args.enable_thinking is not None and not row_tokenizer.encoder.has_thinking_switch:
        logger.warning("enable_thinking does not apply here: the chat template has no such switch.")
    return loaded


def _for_stage(
    picks: dict[str, list[SelectedSource]], stage: str
) -> dict[str, list[SelectedSource]]:
    if stage not in STAGES:
        raise InputError(f"stage = {stage!r}: must be one of {', '.join(STAGES)}.")
    for role, found in picks.items():
        for pick in found:
            schema = pick.source.schema
            if STAGES[stage].rows == "prompts":
                schema = PromptSchema(schema.columns, schema.tags, is_complete=schema.is_complete)
            else:
                schema = schema_for(schema, stage, role)
            pick.source = dataclasses.replace(pick.source, schema=schema)
    return picks


def _load(
    row_tokenizer: RowTokenizer,
    picks: Sequence[SelectedSource],
    faults: Faults,
    allow_running_text: bool,
) -> list[DatasetPart]:
    parts = []
    for pick in picks:
        with faults.gather():
            if allow_running_text and text_windows.is_running_text(pick.source, row_tokenizer.args):
                parts.append(
                    DatasetPart(
                        pick.name, text_windows.tokenize_in_windows(pick.source, row_tokenizer)
                    )
                )
            else:
                block = load_tokens(row_tokenizer, pick.source)
                parts.append(DatasetPart(pick.name, block, pick.source.place, source=pick.source))
            part = parts[-1]
            prompt_tokens = part.count_prompt_tokens() if part.has_only_prompts else None
            part.block.account.report(pick.source.label, prompt_tokens)
    return parts


def _hold_out(
    args: DataArgument, picks: dict[str, list[SelectedSource]], train: list[DatasetPart]
) -> list[DatasetPart]:
    """Takes the dev rows out of `train`."""
    providers = [number for number, pick in enumerate(picks["train"]) if pick.provides_dev]
    sizes = [train[number].block.account.kept for number in providers]
    dev = []
    for number, count in zip(providers, mixing.held_out_counts(args.val_size, sizes), strict=True):
        train[number], held = mixing.hold_out(train[number], count)
        logger.info(f"{held.name}: {held.block.account.kept:,} rows are held out as dev.")
        dev.append(held)
    return dev
