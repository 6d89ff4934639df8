"""Detects a model's layout, and opens it under transformers' names."""

import functools
from pathlib import Path
from typing import Any

from transformers import AutoConfig, GenerationConfig

from llm.data.tokenizer_files import open_tokenizer
from llm.errors import InputError
from llm.hub.snapshots import find_file
from llm.weight_formats import qwen1
from llm.weight_formats.gguf_reader import GgufReader, gguf_file_at
from llm.weight_formats.huggingface import LazyModel, TensorFiles, read_json
from llm.weight_formats.megatron.config import config_differences
from llm.weight_formats.megatron.layout import HF_FOLDER
from llm.weight_formats.megatron.reader import iteration_of, open_megatron


def layout_of(source: str) -> str:
    """`gguf`, `megatron`, `qwen` or `huggingface`. Anything else is for transformers to refuse."""
    folder = Path(source)
    if gguf_file_at(folder):
        return "gguf"
    if folder.is_dir() and not (folder / "config.json").exists() and iteration_of(folder):
        return "megatron"
    try:
        return (
            "qwen"
            if read_json(source, "config.json").get("model_type") == qwen1.MODEL_TYPE
            else "huggingface"
        )
    except (OSError, ValueError, AttributeError):
        return "huggingface"


def open_model(source: str, tokenizer: Any = None, template: str | None = None) -> LazyModel:
    """`template` is the Hugging Face model that a Megatron checkpoint was made from."""
    if file := gguf_file_at(Path(source)):
        model = GgufReader(file).model()
        model.tokenizer = tokenizer or model.tokenizer
        return model
    kind = layout_of(source)
    if kind == "qwen":
        return qwen1.open_qwen(source, read_json(source, "config.json"), tokenizer)
    if kind == "huggingface":
        return _open_plain(source, tokenizer)
    iteration = iteration_of(Path(source)) or Path(source)
    model = open_megatron(iteration)
    model.tokenizer = tokenizer
    if template := template or (
        str(own) if (own := iteration.parent / HF_FOLDER).is_dir() else None
    ):
        known = open_model(template, tokenizer)
        tokens = model.megatron_args.get("vocab_size") or 0
        if unlike := config_differences(model.config, known.config, tokens):
            raise InputError(
                f"{template} is not the model in {iteration}: its {unlike[0]} differs. Remove it, "
                "or name the right one."
            )
        known.config.dtype = model.config.dtype
        model.config, model.tokenizer = known.config, known.tokenizer
        model.generation = known.generation
    elif tokenizer is not None:
        model.config.eos_token_id = tokenizer.eos_token_id
    return model


def _open_plain(source: str, tokenizer: Any) -> LazyModel:
    config = AutoConfig.from_pretrained(source, trust_remote_code=False)
    files = functools.cache(lambda: TensorFiles(source))
    if tokenizer is None and find_file(source, "tokenizer_config.json"):
        tokenizer = open_tokenizer(source)
    saved = find_file(source, "generation_config.json")
    generation = saved and GenerationConfig.from_pretrained(saved.parent)
    return LazyModel(
        config, lambda: list(files().places), lambda key: files().read(key), tokenizer, generation
    )
