"""A result's model card: its `README.md`, with its base, method and scores, and how to load it.

A card is uploaded with the model. So it takes only listed facts from the run's record, and never a
path, a data set's name, a prompt or a row.
"""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from llm.arguments.hub import hub_name_of
from llm.outputs.inventory import MODEL_CARD, read_inventory, with_checksum

# The arguments that describe a training run, where they are set.
_SETTINGS = ("stage", "learning_rate", "lr_scheduler_type", "max_length", "seed")
_SCORE = re.compile(r"(train_loss|(base_|float_)?(eval|test|check)_[\w./-]+|(base|tuned)_[\w.-]+)")
_NOT_A_SCORE = re.compile(r"runtime|per_second|_(samples|examples|tokens|targets)$")
_METHODS = {"lora": "LoRA", "adalora": "AdaLoRA", "full": "full fine-tuning"}


def write_card(
    record: Mapping[str, Any], model_class: str | None, staged: Path, destination: Path
) -> None:
    """Writes the card into `staged`, unless `destination` has a README that is the user's own.

    `model_class` is the class in transformers that loads the model, or the adapter's base, without
    Sculler's help. It is None if there is no such class.
    """
    if (destination / MODEL_CARD).exists() and MODEL_CARD not in read_inventory(destination).files:
        return
    (staged / MODEL_CARD).write_text(
        with_checksum("\n".join(_lines(record, model_class)) + "\n"), "utf-8"
    )


def _lines(record: Mapping[str, Any], model_class: str | None) -> Iterator[str]:
    model = record["model"]
    base, is_adapter = hub_name_of(model["name"] or ""), _is_adapter(record)
    yield "---"
    is_gguf = (record.get("quantization") or {}).get("format") == "gguf"
    yield f"library_name: {'gguf' if is_gguf else 'peft' if is_adapter else 'transformers'}"
    if base:
        yield f"base_model: {json.dumps(base)}"
    yield from ("tags:", "- sculler", "---", "")
    kind = "Adapter" if is_adapter else "Quantized model" if "quantization" in record else "Model"
    origin = f"`{base}`" if base else f"a local `{_word(model['type'])}` model"
    is_new = record["command"] == "pretrain" and not record["arguments"].get("continue_training")
    yield f"# {kind} trained from scratch" if is_new else f"# {kind} made from {origin}"
    yield from ("", f"Made with Sculler {record['code']['sculler']}.", "", "## Method", "")
    yield from _table("Setting", dict(_method(record)))
    if scores := dict(_scores(record)):
        yield from ("", "## Scores", "")
        yield from _table("Score", scores)
    yield from ("", "## Loading", "")
    yield from _loading(record, model_class, base)


def _is_adapter(record: Mapping[str, Any]) -> bool:
    return isinstance(record["model"].get("adapter"), dict) or (
        record["model"].get("method") == "prefix_tuning"
    )


def _method(record: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    model, arguments = record["model"], record["arguments"]
    yield "command", f"sculler {record['command']}"
    if method := model.get("method"):
        yield "method", _METHODS.get(method, method)
    if arguments.get("lora_path") and record["command"] in ("merge", "quant"):
        yield "adapter", "merged in"
    if quantization := record.get("quantization"):
        yield "methods", ", ".join(quantization["methods"])
        for key in ("format", "float_type", "bits", "group_size", "symmetric", "activations"):
            yield key, quantization.get(key)
        yield "written for", ", ".join(quantization.get("readers", ())) or None
    yield "weight_quantize_algo", arguments.get("weight_quantize_algo")
    if record.get("trained"):
        if method in ("lora", "adalora"):
            yield (
                "lora_rank",
                arguments.get("lora_rank") if not arguments.get("lora_path") else None,
            )
        yield from ((key, arguments.get(key)) for key in _SETTINGS)
        yield "global batch size", record["execution"]["global_batch_size"]
        yield "steps", record["progress"]["step"]
        yield "trained parameters", f"{model['trainable_parameters']:,}"


def _scores(record: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    splits = (record.get("data") or {}).values()
    data_sets = [name for split in splits for name in split.get("data_sets", ())]
    for name, value in record["results"].items():
        if any(f"_{data_set}_" in name for data_set in data_sets):
            continue
        if isinstance(value, float) and _SCORE.fullmatch(name) and not _NOT_A_SCORE.search(name):
            yield name, f"{value:.4g}"


def _loading(record: Mapping[str, Any], model_class: str | None, base: str | None) -> Iterator[str]:
    quantization = record.get("quantization") or {}
    if quantization.get("format") == "gguf":
        yield from ("```sh", "llama-cli -m THIS_MODEL/model-*.gguf")
        if "ollama" in quantization.get("readers", ()):
            yield "ollama create my-model -f THIS_MODEL/Modelfile"
        yield "```"
        return
    is_adapter, base = _is_adapter(record), base or "THE_BASE_MODEL"
    is_reward_adapter = is_adapter and record["arguments"].get("stage") == "rm"
    if is_reward_adapter and model_class is None:
        yield "Run `sculler merge` on it. The result is an ordinary sequence classifier."
        return
    yield from ("`THIS_MODEL` is this folder's path, or its name on a hub.", "", "```python")
    is_stock = "transformers" in quantization.get("readers", ["transformers"])
    if model_class is None or not is_stock or quantization.get("format") == "sculler":
        adapter_key = (
            "prefix_path" if record["model"].get("method") == "prefix_tuning" else "lora_path"
        )
        keys = f'"{base}", {adapter_key}="THIS_MODEL"' if is_adapter else '"THIS_MODEL"'
        yield "from llm.arguments import InferenceArgument"
        yield from ("from llm.inference import load_pretrained", "")
        yield f"model, tokenizer = load_pretrained(InferenceArgument(model_name_or_path={keys}))"
    else:
        if is_adapter:
            yield "from peft import PeftModel"
        yield from (f"from transformers import AutoTokenizer, {model_class}", "")
        yield 'tokenizer = AutoTokenizer.from_pretrained("THIS_MODEL")'
        source = base if is_adapter else "THIS_MODEL"
        keys = ", num_labels=1, pad_token_id=tokenizer.pad_token_id" if is_reward_adapter else ""
        yield f'model = {model_class}.from_pretrained("{source}"{keys})'
        if is_adapter:
            yield 'model = PeftModel.from_pretrained(model, "THIS_MODEL")'
    yield "```"


def _table(title: str, rows: Mapping[str, Any]) -> Iterator[str]:
    yield from (f"| {title} | Value |", "|---|---|")
    yield from (f"| {key} | {value} |" for key, value in rows.items() if value is not None)


def _word(text: str) -> str:
    """A config is someone else's file, so only a plain word of it is shown."""
    return re.sub(r"[^\w.-]", "", text)[:60]
