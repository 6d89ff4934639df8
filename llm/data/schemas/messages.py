"""Brings a list of messages into the form that chat templates read."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from llm.data.formats.rows import RowError
from llm.data.schemas.message_content import read_content
from llm.data.schemas.tool_calls import read_calls
from llm.data.schemas.values import as_structure, normalize_key, with_normalized_keys

# `role` and `content`. A reply may have `reasoning_content`, `tool_calls`, and a `weight` of 0.
Message = dict[str, Any]

PRETRAIN = "pretrain"
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_REASONING_BEFORE_CALL = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
# OpenAI's, ms-swift's, Axolotl's and LLaMA-Factory's names for whether a turn is learned.
_WEIGHT_KEYS = ("weight", "loss", "loss_scale", "train", "training", "loss_weight", "loss_mask")
_WEIGHTS = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}
# XTuner's and Firefly's conversations have an object for each exchange.
_EXCHANGE_KEYS = (("input", "output"), ("human", "assistant"), ("user", "assistant"))
_CALL = "function_call"
ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", PRETRAIN)},
    "human": "user",
    "tool_call": _CALL,
    _CALL: _CALL,
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("observation", "function", "ipython", "tool_response", "environment"), "tool"),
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


def read_messages(value: Any, name: str, tags: Mapping[str, str]) -> list[Message]:
    items = as_structure(value, name)
    if not isinstance(items, list):
        raise RowError(f"{name} must be a list of objects with `role` and `content`")
    messages: list[Message] = []
    for number, item in enumerate(_with_roles(items, tags), 1):
        message = _message(item, f"message {number}", tags)
        if results := message.pop("tool_results", None):
            messages += [*results, message] if message["content"].strip() else results
        elif message["role"] == _CALL:
            _append_calls(messages, message, f"message {number}")
        else:
            messages.append(message)
    return messages


def _with_roles(items: list[Any], tags: Mapping[str, str]) -> Iterator[Any]:
    """Gives roles to turns that have none: bare texts, and objects with a whole exchange."""
    are_texts = all(isinstance(item, str) for item in items) and not "".join(items[:1]).startswith(
        "{"
    )
    for number, item in enumerate(items):
        if are_texts:
            yield {"role": "assistant" if number % 2 else "user", "content": item}
            continue
        keys = item.keys() if isinstance(item, dict) and "role_tag" not in tags else set()
        pair = next((pair for pair in _EXCHANGE_KEYS if keys >= set(pair)), None)
        if pair is None or keys & {"role", "from"}:
            yield item
            continue
        rest = {key: value for key, value in item.items() if key not in (*pair, "system")}
        if len(items) == 1 and not (item[pair[0]] or item.get("system")):  # XTuner's plain text
            yield {"role": PRETRAIN, "content": item[pair[1]]}
            continue
        if item.get("system"):
            yield {"role": "system", "content": item["system"]}
        yield {"role": "user", "content": item[pair[0]]}
        yield {"role": "assistant", "content": item[pair[1]], **rest}


def _append_calls(messages: list[Message], message: Message, name: str) -> None:
    """Calls that follow a reply's text, or each other, are one turn."""
    content = message["content"]
    if isinstance(content, str) and (block := _REASONING_BEFORE_CALL.match(content)):
        message["reasoning_content"], content = block[1].strip("\n"), content[block.end() :]
    calls = read_calls(content, name)
    last: Message = messages[-1] if messages else {"role": None}
    if last["role"] != "assistant" or last.get("weight") != message.get("weight"):
        messages.append(message | {"role": "assistant", "content": "", "tool_calls": calls})
        return
    last["tool_calls"] = [*last.get("tool_calls", ()), *calls]
    if thoughts := [m["reasoning_content"] for m in (last, message) if "reasoning_content" in m]:
        last["reasoning_content"] = "\n".join(thoughts)


def _message(item: Any, name: str, tags: Mapping[str, str]) -> Message:
    if isinstance(item, str) and item.startswith("{"):
        item = as_structure(item, name)
    if not isinstance(item, dict):
        raise RowError(f"{name} must be an object with `role` and `content`")
    rest = with_normalized_keys(item)

    def take(tag: str, *usual: str) -> Any:
        keys = [normalize_key(tags[tag])] if tag in tags else usual
        return next((rest.pop(key) for key in keys if key in rest), None)

    given_role = take("role_tag", "role", "from")
    content = take("content_tag", "content", "value", "parts", "text")
    tagged = (role for tag, role in ROLE_TAGS.items() if tag in tags and tags[tag] == given_role)
    role = next(tagged, None) or ROLES.get(normalize_key(str(given_role)[:40]))
    if role is None:
        raise RowError(
            f"{name} has the role {given_role!r:.40}. Use system, user, assistant or tool"
        )
    _read_weight(rest, role, name)
    if role in ("assistant", _CALL):
        given = [rest.pop(key) for key in _REASONING_KEYS if isinstance(rest.get(key), str | list)]
        texts = (read_content(each, "assistant", name)["content"] for each in given)
        if reasoning := "\n".join(dict.fromkeys(text for text in texts if text.strip())):
            rest["reasoning_content"] = reasoning
    if role == _CALL:
        return {"role": role, "content": content, **rest}

    given_calls = [rest.pop(key, None) for key in ("tool_calls", _CALL)]
    calls = [call for given in given_calls if given for call in read_calls(given, name)]
    has_other_parts = calls or "reasoning_content" in rest
    fields = read_content("" if content is None and has_other_parts else content, role, name)
    if calls := [*fields.get("tool_calls", ()), *calls]:
        fields["tool_calls"] = calls
    return {"role": role, **rest, **fields}


def _read_weight(message: Message, role: str, name: str) -> None:
    """Replaces each trainer's flag by `weight`, which is left out where it is 1."""
    if message.get("train_detail") or message.get("training_detail"):
        raise RowError(f"{name} learns only some spans of its text. Split it, or remove that key")
    weights = {
        key: _WEIGHTS.get(str(message[key]).lower()) for key in _WEIGHT_KEYS if key in message
    }
    if isinstance(message.get("masked"), bool):  # torchtune's
        weights["masked"] = int(not message["masked"])
    for key, weight in weights.items():
        if weight is None:
            raise RowError(
                f"{name}: `{key}` must be 0 or 1, and is {message[key]!r:.20}. A turn is learned "
                "in full or not at all. To give some rows more weight, use dataset_weights"
            )
        # A flag that asks to learn a prompt stays, and is reported as a key that is not read.
        if not weight or role in ("assistant", _CALL, PRETRAIN) or key == "weight":
            del message[key]
    if 0 in weights.values():
        message["weight"] = 0
