"""Other tools' spellings. They become ours before any dataclass is built."""

import re
from typing import Any

from llm.arguments.paths import locate

KEYS = {
    "eval_strategy": "evaluation_strategy",
    "gradient_checkpointing": "recompute",
}

# PaddleNLP's model names, and Hugging Face's for the same weights.
MODELS = {
    "gpt2-en": "openai-community/gpt2",
    "gpt2-medium-en": "openai-community/gpt2-medium",
    "gpt2-large-en": "openai-community/gpt2-large",
    "gpt2-xl-en": "openai-community/gpt2-xl",
    "qwen/qwen-7b": "Qwen/Qwen-7B",
    "qwen/qwen-7b-chat": "Qwen/Qwen-7B-Chat",
    "qwen/qwen-14b": "Qwen/Qwen-14B",
    "qwen/qwen-14b-chat": "Qwen/Qwen-14B-Chat",
    "qwen/qwen-72b": "Qwen/Qwen-72B",
    "qwen/qwen-72b-chat": "Qwen/Qwen-72B-Chat",
}


def our_key(key: str) -> str:
    key = re.sub(r"[\s-]", "_", key.strip().lower())
    return KEYS.get(key, key)


def our_value(key: str, value: Any) -> Any:
    if key in ("model_name_or_path", "tokenizer_name_or_path") and isinstance(value, str):
        return value if locate(value).exists() else MODELS.get(value, value)
    if key == "lora_target" and value in ("all-linear", ["all-linear"]):
        return "all"
    if key == "resume_from_checkpoint" and str(value).lower() in ("true", "false"):
        return "true" if str(value).lower() == "true" else None
    return value
