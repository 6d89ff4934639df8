"""The local files and folders that a job's arguments name as its input."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from llm.arguments.parsing.config_files import read_config
from llm.arguments.paths import MODEL_PATH_FIELDS, resolve_path, split_sample_count
from llm.arguments.rewards import reward_kind
from llm.errors import InputError
from llm.outputs.inventory import find_matches
from llm.stored import read_json_object

_MODELS = (
    *MODEL_PATH_FIELDS,
    "teacher_model_name_or_path",
    "template_model",
    "tokenizer_model",
    "chat_template",
    "base_template",
)
_CATALOGUED = ("dataset", "eval_dataset", "train_dataset_mix_ds")
_DATA = (
    *("dataset_name_or_path", *_CATALOGUED, "input", "input_dir", "data_path"),
    *("train_data_path", "valid_data_path", "test_data_path"),
    *("vocab_file", "merge_file", "special_tokens_file"),
)


def model_paths(settings: Mapping[str, Any]) -> Iterator[tuple[str, Path]]:
    """Each model, adapter, tokenizer or template, with its key. An adapter brings its base."""
    named = [(key, settings.get(key)) for key in _MODELS]
    rewards = settings.get("reward_funcs") or ()
    named += [("reward_funcs", entry) for entry in rewards if reward_kind(entry) == "model"]
    for key, name in named:
        if name:
            yield key, resolve_path(name)
            config = read_json_object(resolve_path(name) / "adapter_config.json")
            if isinstance(base := config.get("base_model_name_or_path"), str):
                yield "adapter's base model", resolve_path(locate_base(name, base))


def locate_base(adapter: str, named: str) -> str:
    """The base that an adapter names, or its new place if the two were moved together.

    It looks for the end of the old path in the folders above the adapter. It does so only for an
    adapter with samples of its base's weights, since those refuse a wrong guess.
    """
    folder, old = resolve_path(adapter).absolute(), Path(named)
    if (
        not old.is_absolute()
        or os.path.lexists(old)
        or not (folder / "base_weights.json").is_file()
    ):
        return named
    endings = [Path(*old.parts[start:]) for start in range(1, len(old.parts))]
    places = (parent / ending for ending in endings for parent in folder.parents)
    return next((str(place) for place in places if _is_model(place)), named)


def _is_model(folder: Path) -> bool:
    return bool(read_json_object(folder / "config.json"))


def data_paths(settings: Mapping[str, Any]) -> Iterator[tuple[str, Path]]:
    """Each data file or folder, with its key. Globs and the catalog's names are looked up."""
    for key in _DATA:
        value = settings.get(key) or []
        for name in [value] if isinstance(value, str) else value:
            name = split_sample_count(name)[0]
            path = (key in _CATALOGUED and _catalog_entry(name, settings)) or resolve_path(name)
            yield from ((key, match) for match in dict.fromkeys([path, *find_matches(path)]))


def _catalog_entry(name: str, settings: Mapping[str, Any]) -> Path | None:
    folder = resolve_path(settings.get("dataset_dir") or "data")
    with suppress(InputError, LookupError, TypeError):  # reading the data will say what is wrong
        catalog = dict(read_config(str(folder / "dataset_info.json")))
        return folder / catalog[name]["file_name"]
    return None
