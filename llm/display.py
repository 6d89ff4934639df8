"""Makes text safe to print. File names, configs and data may hold anything."""

import os
import re

# What a terminal acts on, but for tabs and line breaks; and what reverses the text after it.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202d\u202e]")
# Hugging Face's access tokens. No key or package has so long a word after `hf_`.
_HUB_TOKEN = re.compile(r"hf_(?:[a-z]+_)?[A-Za-z0-9]{20,}")
_TOKEN_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "AISTUDIO_ACCESS_TOKEN")
_SHORTEST_TOKEN = 16


def without_escapes(text: str) -> str:
    r"""Writes each control character as Python would, such as `\x1b`."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def sanitized(text: str) -> str:
    """For a log or an error: with no terminal escape, and no access token that can be told."""
    for name in _TOKEN_VARIABLES:
        if len(token := os.environ.get(name, "").strip()) >= _SHORTEST_TOKEN:
            text = text.replace(token, "***")
    return without_escapes(_HUB_TOKEN.sub("***", text))


def print_sanitized(*lines: object) -> None:
    """`print`, for lines that hold names."""
    print(sanitized("\n".join(map(str, lines))), flush=True)
