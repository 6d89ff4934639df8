"""Qwen2.5's shapes, for random models, and the arithmetic that training one takes."""

from typing import Any

from transformers import Qwen2Config

_KEYS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
_SHAPES = {
    "toy": ((32, 64, 2, 4, 2), 256),
    "0.5B": ((896, 4864, 24, 14, 2), 151_936),
    "1.5B": ((1536, 8960, 28, 12, 2), 151_936),
    "7B": ((3584, 18_944, 28, 28, 4), 152_064),
}


def config_of(name: str) -> Any:
    sizes, vocabulary = _SHAPES[name]
    keys = dict(zip(_KEYS.split(), sizes, strict=True))
    return Qwen2Config(**keys, vocab_size=vocabulary, tie_word_embeddings=name != "7B")


def layer_weights(config: Any) -> int:
    """In the matrices of all decoder layers."""
    width = config.hidden_size
    keys = width // config.num_attention_heads * config.num_key_value_heads
    return config.num_hidden_layers * width * (2 * width + 2 * keys + 3 * config.intermediate_size)


def attention_operations(config: Any, pairs: float) -> float:
    """For so many pairs of a query and a key: two products forward, and four back."""
    return 6 * 2 * config.hidden_size * config.num_hidden_layers * pairs
