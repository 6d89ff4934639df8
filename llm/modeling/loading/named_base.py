"""Identifies an adapter's base model by name, when the adapter has no samples of its weights."""

import re
from contextlib import suppress
from pathlib import Path

import torch
from huggingface_hub import try_to_load_from_cache

from llm.arguments import ModelArgument
from llm.arguments.paths import resolve_path
from llm.errors import InputError
from llm.modeling.loading import base_weights, deferred, pretrained
from llm.modeling.loading.base_weights import BaseWeights, Samples
from llm.modeling.loading.quantized import scheme_of

_SAMPLED_LAYERS = 4
_SNAPSHOT = re.compile(r"models--.+--([^/]+)/snapshots/[^/]+/?$")
# Suffixes that cast or quantized copies add to a model's name.
_FORMS = re.compile(
    r"([-_.](awq|gptq|bnb|unsloth|hf|quantized|dynamic|int\d|\dbits?|nf4|[bf][fp]\d+|w\d+a\d+))+$"
)


def is_same_place(named: str, base: str) -> bool:
    return resolve_path(named).resolve() == resolve_path(base).resolve()


def is_same_name(named: str, base: str) -> bool:
    return _model_name(named) == _model_name(base)


def sample(named: str) -> Samples:
    """Samples the named model's weights, if they are on this machine. Nothing is downloaded."""
    weights = BaseWeights()
    with suppress(InputError):
        if folder := _folder(named):
            source = ModelArgument(model_name_or_path=str(folder), lora=True)
            if scheme_of(config := pretrained.load_config(source)):
                record = folder / base_weights.NAME
                return base_weights.read_samples(record if record.is_file() else None)
            count = config.get_text_config().num_hidden_layers
            layers = range(count - 1, -1, -max(count // _SAMPLED_LAYERS, 1))
            for _ in deferred.from_files(source, config, torch.float32, weights)(layers):
                pass
            return weights.samples
    return {}


def _folder(named: str) -> Path | None:
    if resolve_path(named).is_dir():
        return resolve_path(named)
    with suppress(ValueError):  # it is not a hub name
        if isinstance(file := try_to_load_from_cache(named, "config.json"), str):
            return Path(file).parent
    return None


def _model_name(source: str) -> str:
    cached = _SNAPSHOT.search(source)
    return _FORMS.sub("", (cached[1] if cached else resolve_path(source).absolute().name).lower())
