"""Looks data sets up by name: in LLaMA-Factory's `dataset_info.json`, or else as paths."""

import dataclasses
import difflib
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llm.arguments import DataArgument
from llm.arguments.data import read_columns
from llm.arguments.parsing.config_files import read_config
from llm.arguments.paths import data_fault, resolve_path, split_sample_count
from llm.data.schemas.messages import ROLE_TAGS
from llm.data.schemas.row_schema import RowSchema
from llm.data.sources.folders import CATALOG, data_files
from llm.data.sources.memory import memory_splits
from llm.data.sources.source import Source, find_sources, hub_sources, split_sources
from llm.data.sources.split_names import group_by_split
from llm.errors import Faults, InputError
from llm.outputs.inputs import data_paths

logger = logging.getLogger(__name__)

_HUB_KEYS = {"subset": "name", "folder": "data_dir"}
_REMOTE_KEYS = ("ms_hub_url", "om_hub_url", "script_url", "cloud_file_name")
_KEYS = {"file_name", "hf_hub_url", "split", "formatting", "ranking", "num_samples"}
_KEYS |= {"columns", "tags", *_HUB_KEYS, *_REMOTE_KEYS}
_TAGS = ("role_tag", "content_tag", *ROLE_TAGS)


@dataclass(frozen=True)
class NamedDataset:
    name: str
    splits: dict[str, Source]
    # The rows that an epoch draws from it, if not all.
    samples: int | None = None


class Catalog:
    def __init__(self, args: DataArgument) -> None:
        self.args, self.path = args, resolve_path(args.dataset_dir) / CATALOG
        self.entries: dict[str, Any] = {}
        self.read_a_path = False
        if args.dataset or args.eval_dataset or args.train_dataset_mix_ds:
            if self.path.is_file():
                self.entries = dict(read_config(str(self.path)))
            elif args.is_non_default("dataset_dir"):
                raise InputError(
                    f"dataset_dir = {args.dataset_dir!r} has no {CATALOG}. Add one, or remove "
                    "the key and give whole paths in dataset."
                )

    def find(self, key: str, general: bool = False) -> list[NamedDataset]:
        """The data sets that an argument names. `columns` and `task_name` skip general data."""
        value = getattr(self.args, key) or []
        named = [(value, None)] if isinstance(value, str) else list(map(split_sample_count, value))
        found, faults = [], Faults()
        for (name, count), short in zip(named, _short_names([n for n, _ in named]), strict=True):
            with faults.gather():
                if name in self.entries and not isinstance(value, str):
                    entry = self._entry(name)
                    found.append(dataclasses.replace(entry, samples=count or entry.samples))
                elif fault := data_fault(name):
                    near = difflib.get_close_matches(name, self.entries, n=1)
                    hint = f" Did you mean {near[0]}?" if near else ""
                    listed = f" {self.path} has no such entry.{hint}" if self.entries else ""
                    faults.append(f"{key} = {name!r}: {fault}{listed}")
                else:
                    found.append(NamedDataset(short, self._path(name, general), count))
        faults.raise_any()
        return [self._limited(data) for data in found]

    def in_memory(self, data: Any) -> list[NamedDataset]:
        if self.args.dataset or self.args.dataset_name_or_path or self.args.task_name:
            raise InputError(
                "data is given, so dataset_name_or_path, dataset and task_name cannot be. Keep one."
            )
        self.read_a_path = True
        splits = memory_splits(data, RowSchema(self.args.columns or {}))
        return [self._limited(NamedDataset("data", splits))]

    def _limited(self, data: NamedDataset) -> NamedDataset:
        if not (limit := self.args.max_samples):
            return data
        if data.samples:  # they are drawn from all of its rows
            return dataclasses.replace(data, samples=min(data.samples, limit))
        splits = {key: dataclasses.replace(rows, limit=limit) for key, rows in data.splits.items()}
        return dataclasses.replace(data, splits=splits)

    def _path(self, name: str, general: bool) -> dict[str, Source]:
        paths = (path for _, path in data_paths(vars(self.args)))
        named = [
            path
            for path in paths
            if not resolve_path(name).resolve().is_relative_to(path.resolve())
        ]
        if general:
            splits = find_sources(name, None, self.args.lazy, named, self.args.encoding)
            return _with_schema(splits, RowSchema())
        self.read_a_path = True
        splits = find_sources(name, self.args.task_name, self.args.lazy, named, self.args.encoding)
        return _with_schema(splits, RowSchema(self.args.columns or {}))

    def _entry(self, name: str) -> NamedDataset:
        entry, where = self.entries[name], f"{self.path}, entry {name!r}"
        try:
            schema, samples = _entry_schema(entry), entry.get("num_samples")
            if samples is not None and (type(samples) is not int or samples < 1):
                raise InputError("num_samples must be a positive whole number.")
            splits = self._entry_splits(entry)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        local = {*_HUB_KEYS, "split"} if "hf_hub_url" not in entry else set()
        if unread := entry.keys() - (_KEYS - local):
            logger.warning(f"{where}: these keys are not read: {', '.join(sorted(unread))}.")
        return NamedDataset(name, _with_schema(splits, schema), samples)

    def _entry_splits(self, entry: dict[str, Any]) -> dict[str, Source]:
        if "hf_hub_url" in entry:
            options = {ours: entry[key] for key, ours in _HUB_KEYS.items() if key in entry}
            options["split"] = entry.get("split", "train")
            return hub_sources(str(entry["hf_hub_url"]), self.args.lazy, **options)
        if "file_name" not in entry or entry.keys() & set(_REMOTE_KEYS):
            raise InputError("it needs a file_name alone, or an hf_hub_url. Download the data.")
        path = self.path.parent / str(entry["file_name"])
        if not path.exists():
            raise InputError(f"there is no file {path}. file_name is relative to dataset_dir.")
        return split_sources(
            str(path), group_by_split(data_files(path) if path.is_dir() else [path])
        )


def _entry_schema(entry: Any) -> RowSchema:
    if not isinstance(entry, dict):
        raise InputError('it must be an object, such as {"file_name": "train.json"}.')
    columns, tags = entry.get("columns") or {}, entry.get("tags") or {}
    if not isinstance(columns, dict) or not isinstance(tags, dict):
        raise InputError("columns and tags must be objects.")
    columns = {"label" if part == "kto_tag" else part: key for part, key in columns.items()}
    if entry.get("ranking"):
        columns = {"chosen": "chosen", "rejected": "rejected"} | columns
    if entry.get("formatting", "alpaca") not in ("alpaca", "sharegpt", "openai"):
        raise InputError("formatting must be alpaca, sharegpt or openai.")
    if unknown := tags.keys() - _TAGS:
        raise InputError(f"there is no tag {min(unknown)}. Use {', '.join(_TAGS)}.")
    columns = {part: key for part, key in columns.items() if key or part in ("passage", "choices")}
    if columns.keys() == {"prompt"}:  # LLaMA-Factory's way to name a text corpus
        columns = {"text": columns["prompt"]}
    words = {tag: str(word) for tag, word in tags.items() if word}
    return RowSchema(read_columns(columns), words, is_complete=True)


def _with_schema(splits: dict[str, Source], schema: RowSchema) -> dict[str, Source]:
    return {
        key: dataclasses.replace(source, schema=schema, reads_documents=True)
        for key, source in splits.items()
    }


def _short_names(names: Sequence[str]) -> list[str]:
    """Names for logs and metrics: the shortest ending of each path that is unique."""
    paths = [Path(re.sub(r"(\.(jsonl?|csv|tsv|parquet|gz))+$", "", name)).parts for name in names]
    for count in range(1, max(map(len, paths), default=0) + 1):
        short = [re.sub(r"\W+", "_", "_".join(parts[-count:])).strip("_") for parts in paths]
        if all(short) and len(set(short)) == len(short):
            return short
    return [f"data{number}" for number in range(1, len(names) + 1)]
