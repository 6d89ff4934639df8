"""Decides which sources make up each split."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from llm.arguments import DataArgument
from llm.arguments.base import warn_unused
from llm.data.sources.catalog import Catalog, NamedDataset
from llm.data.sources.source import Source
from llm.data.sources.split_names import UNSPLIT
from llm.errors import Faults, InputError

logger = logging.getLogger(__name__)

SPLITS = ("train", "dev", "test")
_ADVICE = {
    "train": "Name its files in dataset, or pick a hub's split in a dataset_info.json",
    "dev": "Set val_size or eval_dataset, or pass --do_eval false",
    "test": "Give a folder with a test.json, or set eval_dataset, or pass --do_predict false",
}


@dataclass
class SelectedSource:
    """A source that a split is made of."""

    name: str
    source: Source
    samples: int | None = None
    # Whether `val_size` takes dev rows from it.
    provides_dev: bool = False


def select_sources(
    args: DataArgument,
    splits: Sequence[str] | None,
    faults: Faults,
    calibrates: bool = False,
    in_memory: Any = None,
) -> dict[str, list[SelectedSource]]:
    """The sources of each split, and under `general` those that are blended into `train`.

    In a run that only scores, `seen` has the training data, whose rows must stay out of the score.
    In a run that calibrates, a `quant` split takes the place of `train`.
    """
    if in_memory is None and not (args.dataset_name_or_path or args.dataset or args.eval_dataset):
        raise InputError("dataset_name_or_path or dataset is required.")
    wanted, catalog = splits or SPLITS, Catalog(args)
    if in_memory is None:
        data_sets = catalog.find("dataset" if args.dataset else "dataset_name_or_path")
    else:
        data_sets = catalog.in_memory(in_memory)
    picks: dict[str, list[SelectedSource]] = {role: [] for role in (*SPLITS, "general", "seen")}
    for data in data_sets:
        # Rows without a split are the training data or, in a run that only scores, what it scores.
        default = "train" if args.val_size or args.eval_dataset else wanted[0]
        sources = {
            default if split == UNSPLIT else split: rows for split, rows in data.splits.items()
        }
        if calibrates and "quant" in sources:
            sources["train"] = sources["quant"]
        provides_dev = bool(args.val_size) and "dev" not in sources
        if "train" in wanted or (provides_dev and "dev" in wanted):
            if "train" not in sources:
                raise InputError(_missing("train", [data]))
            picks["train"].append(
                SelectedSource(data.name, sources["train"], data.samples, provides_dev)
            )
        elif "train" in sources and not args.lazy:
            picks["seen"].append(SelectedSource(data.name, sources["train"]))
        for split in ("test",) if args.eval_dataset else ("dev", "test"):
            if split in sources and split in wanted:
                picks[split].append(SelectedSource(data.name, sources[split], data.samples))
    if "dev" in wanted:
        picks["dev"] += [_only("dev", data) for data in catalog.find("eval_dataset")]
    if splits and "test" in splits and not picks["test"]:  # as in LLaMA-Factory
        picks["test"] = [_only("dev", data) for data in catalog.find("eval_dataset")]
    if "train" in wanted and args.train_dataset_mix_ratio:
        general = catalog.find("train_dataset_mix_ds", general=True)
        picks["general"] = [_only("train", data) for data in general]
        for pick in picks["general"]:
            if any(pick.name == data.name for data in data_sets):
                pick.name += "_general"

    holds_out = any(pick.provides_dev for pick in picks["train"])
    for split in splits or ():
        if not (picks[split] or (split == "dev" and holds_out)):
            faults.append(_missing(split, data_sets))  # the other splits are still read, for theirs
    unused = dict(args.unused(wanted))
    if args.val_size and not holds_out:
        unused["val_size"] = "the data has a dev split of its own"
    elif args.val_size and "dev" not in wanted:
        logger.warning("val_size holds rows out of training, but do_eval is off: none is scored.")
    if data_sets and args.eval_dataset and not (picks["train"] or picks["test"] or picks["seen"]):
        unused["dataset" if args.dataset else "dataset_name_or_path"] = "only eval_dataset is read"
    for name in ("columns", "task_name"):
        if getattr(args, name) and not catalog.read_a_path:
            unused[name] = "dataset_info.json describes the data"
    warn_unused(unused.items())
    return picks


def _only(split: str, data: NamedDataset) -> SelectedSource:
    """The rows of a data set that is named for one purpose."""
    for name in (UNSPLIT, split, *data.splits) if len(data.splits) == 1 else (split,):
        if name in data.splits:
            return SelectedSource(data.name, data.splits[name], data.samples)
    raise InputError(
        f"{data.name} has no {split} split, only {', '.join(data.splits)}. Name a file."
    )


def _missing(split: str, data_sets: Sequence[NamedDataset]) -> str:
    labels = ", ".join(source.label for data in data_sets for source in data.splits.values())
    others = f", only {labels:.300}" if labels else ""
    return f"There is no {split} split{others}. {_ADVICE[split]}."
