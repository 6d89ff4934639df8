"""Brings tools and tool calls into OpenAI's form, which chat templates read."""

import re
from typing import Any

from llm.data.formats.rows import RowError
from llm.data.schemas.values import as_structure

_ARGUMENTS = ("arguments", "parameters", "args", "input")
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def read_tools(value: Any, wrap: bool) -> list[Any]:
    """With `wrap`, a bare function's schema is wrapped as the tool that serving would send."""
    tools = as_structure(value, "`tools`")
    tools = [as_structure(t, "a tool") for t in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise RowError("`tools` must be a list of JSON schemas")
    return [each for tool in tools for each in _openai_tools(tool, wrap)]


def _openai_tools(tool: dict[str, Any], wrap: bool) -> list[dict[str, Any]]:
    if declared := tool.get("functionDeclarations") or tool.get("function_declarations"):
        return read_tools(declared, wrap=True)  # Gemini's
    if "input_schema" in tool:  # Anthropic's
        wrap, tool = True, {"parameters" if k == "input_schema" else k: v for k, v in tool.items()}
    return [{"type": "function", "function": tool} if wrap and "function" not in tool else tool]


def read_calls(value: Any, name: str) -> list[dict[str, Any]]:
    name = f"the tool call of {name}"
    if (
        isinstance(value, str)
        and value.lstrip().startswith("<")
        and not _TAGGED_CALL.sub("", value).strip()
    ):
        value = _TAGGED_CALL.findall(value)
    given = as_structure(value, name)
    calls = []
    for call in given if isinstance(given, list) else [given]:
        call = as_structure(call, name)
        if isinstance(call, dict) and "function" not in call:
            bare = {key: item for key, item in call.items() if key != "id"}
            call = {key: call[key] for key in ["id"] if key in call} | {"function": bare}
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
