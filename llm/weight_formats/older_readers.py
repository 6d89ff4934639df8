"""Adds to a saved folder's settings the spellings that transformers 4.57 and Ollama read."""

import json
from pathlib import Path
from typing import Any

from llm.stored import read_json_object

_NEOX = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}


def add_older_config_keys(folder: Path) -> None:
    """Without `rope_theta`, Ollama takes a rotary base of 0, and transformers 4.57 its default."""
    config = read_json_object(file := folder / "config.json")
    for part in (config, *(each for each in config.values() if isinstance(each, dict))):
        rope, family = part.get("rope_parameters") or {}, part.get("model_type")
        if family in ("qwen3_moe", "qwen3_vl_moe_text") and "num_local_experts" in part:
            part["num_experts"] = part["num_local_experts"]
        if family in ("gemma3_text", "gemma3n_text", "olmo3") and "full_attention" in rope:
            if family != "olmo3":
                part["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
            rope = rope["full_attention"]
        keys = _older_rope_keys(rope)
        part |= {_NEOX.get(k, k): v for k, v in keys.items()} if family == "gpt_neox" else keys
    _write(file, config)


def add_older_tokenizer_keys(folder: Path) -> None:
    config = read_json_object(file := folder / "tokenizer_config.json")
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    _write(file, config)


def _older_rope_keys(rope: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 reads these too, and they give it the same positions."""
    if "rope_theta" not in rope:
        return {}
    keys: dict[str, Any] = {
        name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope
    }
    scaling = {name: value for name, value in rope.items() if name not in keys}
    kind = rope.get("rope_type", "default")
    if kind in ("linear", "yarn"):  # Ollama knows these two by the oldest key
        scaling["type"] = kind
    if kind != "default" or "mrope_section" in rope:
        keys["rope_scaling"] = scaling
    return keys


def _write(file: Path, content: dict[str, Any]) -> None:
    file.write_text(
        json.dumps(content, indent=2, sort_keys=True, ensure_ascii=False) + "\n", "utf-8"
    )
