"""Reads a message's content: a string, or the typed parts of OpenAI, Anthropic and others."""

import json
from typing import Any

from llm.data.formats.rows import RowError
from llm.data.schemas.passages_and_choices import text_or_json
from llm.data.schemas.tool_calls import read_calls
from llm.data.schemas.values import as_text

_TEXT = ("text", "input_text", "output_text")
_REASONING = ("thinking", "reasoning")
# Gemini's parts have no `type`, and are told by their key.
_UNTYPED = {
    "functionCall": "tool_call",
    "function_call": "tool_call",
    "functionResponse": "function_response",
    "function_response": "function_response",
    "text": "text",
}


def read_content(content: Any, role: str, name: str) -> dict[str, Any]:
    """The fields of a message: `content`, and any `reasoning_content` and `tool_calls`.

    Anthropic and Gemini put tools' results in a user's message. Those come back as messages of
    their own, under `tool_results`.
    """
    if isinstance(content, dict) and content.keys() <= {"role", "parts"}:
        content = content.get("parts")
    is_parts = isinstance(content, list) and all(map(_part_type, content))
    if role == "tool" and isinstance(content, dict | list):
        if not (is_parts and all(part.get("type") in _TEXT for part in content)):
            return {"content": json.dumps(content, ensure_ascii=False, default=str)}
    elif role == "assistant" and isinstance(content, dict):  # a structured answer
        return {"content": text_or_json(content, f"the content of {name}")}
    if not is_parts:
        return {"content": as_text(content, f"the content of {name}")}

    fields: dict[str, Any] = {"content": ""}
    for part in content:
        kind = _part_type(part)
        value = next(
            (part[key] for key in (kind, *_UNTYPED, "value", "content") if key in part), None
        )
        if kind in _TEXT:
            fields["content"] += as_text(value, f"a part of {name}")
        elif kind in _REASONING and role == "assistant":
            text = read_content(value, role, name)["content"]  # Mistral nests parts in it
            fields["reasoning_content"] = fields.get("reasoning_content", "") + text
        elif kind in ("tool_use", "tool_call") and role == "assistant":
            call = value or {key: item for key, item in part.items() if key != "type"}
            fields.setdefault("tool_calls", []).extend(read_calls(call, name))
        elif kind in ("tool_result", "function_response") and role == "user":
            fields.setdefault("tool_results", []).append(_tool_result(part, value, name))
        else:
            raise RowError(
                f"{name} has a part that is not text ({kind!s:.40}). Only text can be trained on"
            )
    return fields


def _part_type(part: Any) -> Any:
    if not isinstance(part, dict):
        return None
    if part.get("thought") is True:
        return "thinking"
    return part.get("type") or next((kind for key, kind in _UNTYPED.items() if key in part), None)


def _tool_result(part: dict[str, Any], value: Any, name: str) -> dict[str, Any]:
    result: dict[str, Any] = {"role": "tool"}
    if "tool_use_id" in part:
        result["tool_call_id"] = part["tool_use_id"]
    elif isinstance(value, dict) and "response" in value:
        result["name"], value = value.get("name"), value["response"]
    if isinstance(value, list) and any(_part_type(each) in ("image", "document") for each in value):
        raise RowError(f"{name} has a tool result that is not text. Only text can be trained on")
    return result | read_content("" if value is None else value, "tool", name)
