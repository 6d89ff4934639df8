"""Keeps access tokens out of messages, and off the command lines of the processes that we start."""

import json
import os
import re
from collections.abc import Sequence

# Any tool's key for an access token, however it is typed.
TOKEN_KEY = re.compile(r"(hub|aistudio)[\s_-]token|api[\s_-]?key", re.IGNORECASE)
# Other users can read a process's command line, but not its environment.
_VARIABLE = "SCULLER_TOKEN_FLAGS"


def is_hub_token(text: str) -> bool:
    return bool(re.fullmatch(r"hf_[A-Za-z0-9]{34}", text))


def split_token_flags(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Splits a command line into the words that are safe to show, and the flags with a token."""
    public, private = list[str](), list[str]()
    after_dashes = is_token = False
    for word in words:
        after_dashes |= word.startswith("--")
        if word.startswith("--") or not after_dashes:
            key, equals, _ = word.partition("=")
            is_token = bool(TOKEN_KEY.search(key) and (equals or after_dashes))
            word = f"--{word}" if is_token and not after_dashes else word
        (private if is_token else public).append(word)
    return public, private


def move_tokens_to_env(words: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The command line and the environment variables for a `sculler` process with these words."""
    public, private = split_token_flags(words)
    return public, {_VARIABLE: json.dumps(private)}


def token_flags_from_env() -> list[str]:
    """The flags that our launcher kept off this process's command line."""
    return json.loads(os.environ.pop(_VARIABLE, "[]"))
