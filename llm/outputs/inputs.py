"""The local files and folders that a job's arguments name as its input."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from llm.arguments.parsing.config_files import read_config
from llm.arguments.paths import MODEL_PATH_FIELDS, resolve_path, split_sample_count
from llm.errors import InputError
from llm.outputs.inventory import find_matches
from llm.stored import read_json_object

_MODELS = (
    *MODEL_PATH_FIELDS,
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
    for key in _MODELS:
        if name := settings.get(key):
            yield key, resolve_path(name)
            config = read_json_object(resolve_path(name) / "adapter_config.json")
            if isinstance(base := config.get("base_model_name_or_path"), str):
                yield "adapter's base model", resolve_path(base)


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
