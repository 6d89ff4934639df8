"""Reads a JSON Lines file into conversations."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llm.errors import InputError

Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_READ_KEYS = {"src", "tgt", "context", "messages", "tools", "system"}


class RowError(ValueError):
    """What is wrong with one row. Whoever catches it knows the file and the line."""


@dataclass
class Conversation:
    messages: list[Message]
    # What the chat template may read besides the messages: `tools`, and a row's `context`.
    variables: dict[str, Any] = field(default_factory=dict)
    from_messages: bool = False
    unread_keys: frozenset[str] = frozenset()


def is_supervised(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yields each line that is not blank, with its number."""
    try:
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.read(4))
        # Bytes that do not decode reach `parse_row`, which reports them with their line.
        with path.open(encoding=encoding, errors="surrogateescape") as lines:
            for number, line in enumerate(lines, 1):
                if number == 1 and line.lstrip().startswith("["):
                    raise InputError(
                        f"{path} holds a JSON array. Write JSON Lines: one object on each line."
                    )
                if line.strip():
                    yield number, line
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def parse_row(line: str) -> Conversation:
    try:
        row = json.loads(line)
        json.dumps(row, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise RowError("it is not valid UTF-8 text. Save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise RowError(
            f"not valid JSON: {error.msg} (column {error.colno}). Each line must be one object"
        ) from None
    except (RecursionError, ValueError):
        raise RowError("it is nested too deeply, or holds an oversized number") from None
    if not isinstance(row, dict):
        raise RowError("each line must be a JSON object")

    row = {key: value for key, value in row.items() if value is not None}
    if "messages" in row and not row.keys() & {"src", "tgt"}:
        messages = _messages(row["messages"])
    elif "src" in row and "tgt" in row and "messages" not in row:
        messages = _turns(row["src"], row["tgt"])
    else:
        keys = ", ".join(row) or "none"
        raise RowError(f"a row needs either `src` and `tgt`, or `messages`. Its keys: {keys:.200}")

    variables = row.get("context") or {}
    if not isinstance(variables, dict):
        raise RowError("`context` must be an object of template variables. Put text in `src`")
    if system := row.get("system") or variables.pop("system", None):
        if messages[0]["role"] == "system":
            raise RowError("it has both `system` and a system message. Keep one")
        messages.insert(0, {"role": "system", "content": _text(system, "`system`")})
    if tools := row.get("tools"):
        if not isinstance(tools, list):
            raise RowError("`tools` must be a list of JSON schemas")
        variables["tools"] = tools
    return Conversation(messages, variables, "messages" in row, frozenset(row.keys() - _READ_KEYS))


def _turns(src: Any, tgt: Any) -> list[Message]:
    sources, targets = (side if isinstance(side, list) else [side] for side in (src, tgt))
    if len(sources) != len(targets) or not sources:
        raise RowError(
            f"`src` has {len(sources)} turns and `tgt` has {len(targets)}. Give one of each a turn"
        )
    messages = []
    for source, target in zip(sources, targets, strict=True):
        messages.append({"role": "user", "content": _text(source, "`src`")})
        messages.append({"role": "assistant", "content": _text(target, "`tgt`")})
    return messages


def _messages(messages: Any) -> list[Message]:
    if not isinstance(messages, list) or not all(isinstance(item, dict) for item in messages):
        raise RowError("`messages` must be a list of objects with `role` and `content`")
    for number, message in enumerate(messages, 1):
        if message.get("role") not in ROLES:
            role = message.get("role")
            raise RowError(f"message {number} has the role {role!r:.40}. Use {', '.join(ROLES)}")
        if message.get("weight") not in (None, 0, 1):
            raise RowError(f"message {number}: `weight` must be 0 or 1")
        if message.get("tool_calls") and message.get("content") is None:
            message["content"] = ""
        message["content"] = _text(message.get("content"), f"the content of message {number}")
    if not any(is_supervised(message) for message in messages):
        raise RowError("it has no assistant message to learn from")
    if is_supervised(messages[0]):
        raise RowError('it starts with a reply. Put a prompt first, or give it "weight": 0')
    return messages


def _text(value: Any, name: str) -> str:
    if isinstance(value, str):
        return value
    if type(value) is int:
        return str(value)
    raise RowError(f"{name} must be text, and is {json.dumps(value):.40}. Write it as one string")
