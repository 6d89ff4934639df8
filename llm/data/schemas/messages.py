"""Brings messages, tools and tool calls into the form that chat templates read."""

import ast
import datetime
import decimal
import functools
import json
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

from llm.data.formats.json_text import Number, parse_json
from llm.data.formats.rows import RowError, check_depth

Message = dict[str, Any]

_STRING = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_CALL = "function_call"
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    "tool_call": _CALL,
    _CALL: _CALL,
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("observation", "function", "ipython", "tool_response"), "tool"),
}
# LLaMA-Factory's names for a data set's own spellings of the roles.
ROLE_TAGS = {
    "system_tag": "system",
    "user_tag": "user",
    "assistant_tag": "assistant",
    "observation_tag": "tool",
    "function_tag": _CALL,
}


def is_supervised(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


@functools.lru_cache(4096)
def normalize_key(key: str) -> str:
    """A key or a column's name, whatever its case and spacing."""
    key = unicodedata.normalize("NFKC", key).strip(" \t\r\n\ufeff\u200b")
    return re.sub(r"[\s-]+", "_", key.lower())


def with_normalized_keys(record: Mapping[str, Any]) -> dict[str, Any]:
    """The record without its missing values."""
    given = {key: value for key, value in record.items() if value is not None}
    plain = {normalize_key(key): value for key, value in given.items()}
    if len(plain) < len(given):
        ((twice, _),) = Counter(map(normalize_key, given)).most_common(1)
        raise RowError(f"it has two keys that read as {twice!r:.40}. Rename one")
    return plain


def as_text(value: Any, name: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, Number):
        return value.text
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float | decimal.Decimal | datetime.date | datetime.time):
        return str(value)
    shown = "missing" if value is None else f"{json.dumps(value, default=str):.40}"
    raise RowError(f"{name} must be text, and is {shown}. Write it as one string")


def as_structure(value: Any, name: str) -> Any:
    """A list or an object, which a table's cell holds as JSON or as Python prints it."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value.strip())
    except RowError as error:
        # pandas prints an array without commas, and Python would join its strings silently.
        if not re.search(r"'\s*'", _STRING.sub("'", value)):
            try:
                with warnings.catch_warnings(action="ignore"):
                    literal = ast.literal_eval(value.strip())
                check_depth(literal)
                return json.loads(json.dumps(literal))
            except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                pass
        raise RowError(f"{name} is text, and {str(error).removeprefix('it ')}") from None


def read_messages(value: Any, name: str, tags: Mapping[str, str]) -> list[Message]:
    items = as_structure(value, name)
    if not isinstance(items, list):
        raise RowError(f"{name} must be a list of objects with `role` and `content`")
    messages: list[Message] = []
    for number, item in enumerate(items, 1):
        message = _message(item, f"message {number}", tags)
        if message["role"] != _CALL:
            messages.append(message)
            continue
        # Calls that follow a reply's text, or each other, are one turn.
        calls = _calls(message["content"], f"message {number}")
        last: Message = messages[-1] if messages else {"role": None}
        if last["role"] == "assistant" and last.get("weight") == message.get("weight"):
            last["tool_calls"] = [*last.get("tool_calls", ()), *calls]
        else:
            messages.append(message | {"role": "assistant", "content": "", "tool_calls": calls})
    return messages


def read_tools(value: Any, wrap: bool) -> list[Any]:
    """With `wrap`, a bare function's schema is wrapped as the tool that serving would send."""
    tools = as_structure(value, "`tools`")
    tools = [as_structure(t, "a tool") for t in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise RowError("`tools` must be a list of JSON schemas")
    return [
        {"type": "function", "function": tool} if wrap and "function" not in tool else tool
        for tool in tools
    ]


def _message(item: Any, name: str, tags: Mapping[str, str]) -> Message:
    if isinstance(item, str) and item.startswith("{"):
        item = as_structure(item, name)
    if not isinstance(item, dict):
        raise RowError(f"{name} must be an object with `role` and `content`")
    rest = with_normalized_keys(item)

    def take(tag: str, *usual: str) -> Any:
        keys = [normalize_key(tags[tag])] if tag in tags else usual
        return next((rest.pop(key) for key in keys if key in rest), None)

    given_role, content = take("role_tag", "role", "from"), take("content_tag", "content", "value")
    tagged = (role for tag, role in ROLE_TAGS.items() if tag in tags and tags[tag] == given_role)
    role = next(tagged, None) or _ROLES.get(normalize_key(str(given_role)[:40]))
    if role is None:
        raise RowError(
            f"{name} has the role {given_role!r:.40}. Use system, user, assistant or tool"
        )
    if "loss" in rest and "weight" not in rest:  # ms-swift's name for it
        rest["weight"] = rest.pop("loss")
    if (weight := rest.pop("weight", 1)) in (0, "0"):
        rest["weight"] = 0
    elif weight not in (1, "1"):
        raise RowError(f"{name}: `weight` must be 0 or 1")
    calls = [rest.pop(key, None) for key in ("tool_calls", _CALL)]
    if calls := [call for given in calls if given for call in _calls(given, name)]:
        rest["tool_calls"] = calls
    if role != _CALL:
        content = "" if calls and content is None else _content(content, role, name)
    return {"role": role, "content": content, **rest}


def _content(content: Any, role: str, name: str) -> str:
    if isinstance(content, list) and all(isinstance(p, dict) and "type" in p for p in content):
        if all(part["type"] == "text" for part in content):
            return "".join(as_text(part.get("text"), f"a part of {name}") for part in content)
        if role != "tool":
            raise RowError(f"{name} has a part that is not text. Only text can be trained on")
    if role == "tool" and isinstance(content, dict | list):
        return json.dumps(content, ensure_ascii=False, default=str)
    return as_text(content, f"the content of {name}")


def _calls(value: Any, name: str) -> list[dict[str, Any]]:
    name = f"the tool call of {name}"
    given = as_structure(value, name)
    calls = []
    for call in given if isinstance(given, list) else [given]:
        call = as_structure(call, name)
        if isinstance(call, dict) and "function" not in call:
            call = {key: call.pop(key) for key in ["id"] if key in call} | {"function": call}
        function = call["function"] if isinstance(call, dict) else None
        if not isinstance(function, dict) or "name" not in function:
            raise RowError(f"{name} needs a `name` and `arguments`")
        key = next((key for key in _ARGUMENTS if key in function), "arguments")
        if stray := function.keys() - {"name", "type", key} if key not in function else ():
            raise RowError(f"{name} has `{min(stray):.40}`, but no `arguments`. Rename that key")
        # OpenAI's are JSON text, which templates would quote a second time.
        arguments = as_structure(function.get(key) or {}, f"`{key}` in {name}")
        function = {k: v for k, v in function.items() if k != key} | {"arguments": arguments}
        calls.append({"type": "function", **call, "function": function})
    return calls
