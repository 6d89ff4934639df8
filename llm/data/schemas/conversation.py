"""Builds a conversation from the parts of a row: its messages, or its prompt and reply."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from llm.data.formats.rows import RowError
from llm.data.schemas.known_keys import OPTIONAL_KEYS
from llm.data.schemas.message_content import read_content
from llm.data.schemas.messages import PRETRAIN, ROLES, Message, is_supervised, read_messages
from llm.data.schemas.passages_and_choices import passage_text, text_or_json
from llm.data.schemas.tokenized import LabelledTokens
from llm.data.schemas.tool_calls import read_calls, read_tools
from llm.data.schemas.values import as_structure, as_text

_SEVERAL_ANSWERS = "of several `answers`, training learns only the first, and scores accept any"


@dataclass
class Conversation:
    messages: list[Message]
    # What the chat template may read besides the messages: `tools`, and a row's `context`.
    variables: dict[str, Any] = field(default_factory=dict)
    # A plain `text` row has this, and no messages.
    text: str | None = None
    # A row that is already tokenized has these, and no messages.
    tokenized: list[LabelledTokens] = field(default_factory=list)
    from_messages: bool = False
    shape: str = ""
    keys: frozenset[str] = frozenset()
    unread_keys: frozenset[str] = frozenset()
    remarks: frozenset[str] = frozenset()
    # Answers that are as right as the last reply. They are scored against, and never learned.
    other_answers: tuple[str, ...] = ()


def read_conversation(
    parts: dict[str, Any], names: dict[str, str], tags: Mapping[str, str], needs_reply: bool
) -> Conversation:
    """`parts` maps `prompt`, `response` and so on to their values, and `names` to their keys."""
    parts = {p: v for p, v in parts.items() if p not in OPTIONAL_KEYS or not _is_blank(v)}
    context = parts.pop("context", {})
    passages = [("\n", text_or_json(parts["query"], names["query"]))] if "query" in parts else []
    # PaddleNLP's context holds a template's variables. Dolly's and HotpotQA's are passages.
    may_be_passages = names.get("prompt", "`src`") != "`src`"
    if not isinstance(context, dict) or (
        may_be_passages and any(isinstance(value, list) for value in context.values())
    ):
        passages.append(("\n\n", passage_text(context, names["context"])))
        context = {}
    extra = as_structure(parts.get("variables", {}), "`chat_template_kwargs`")
    if not isinstance(extra, dict):
        raise RowError("`chat_template_kwargs` must be an object")
    variables = extra | context

    other_answers: list[str] = []
    prompt = parts.get("prompt")
    is_chat = isinstance(prompt, list) and any(isinstance(item, dict) for item in prompt)
    if "response" in parts and names["response"] == "`answers`":
        if "tools" in parts:  # xLAM's function calls
            calls = read_calls(parts["response"], names["response"])
            parts["response"] = {"role": "assistant", "content": "", "tool_calls": calls}
        elif not isinstance(prompt, list) or (is_chat and not _are_messages(parts["response"])):
            parts["response"], *other_answers = _alternatives(parts["response"], names["response"])
    if "messages" in parts:
        messages = read_messages(parts["messages"], names["messages"], tags)
        # XTuner's and ms-swift's spellings of plain text.
        if len(messages) == 1 and _is_document(messages[0]):
            return Conversation([], text=messages[0]["content"])
    elif is_chat:
        messages = _prompt_and_completion(parts, names, tags)
    elif "response" not in parts:
        messages = [{"role": "user", "content": as_text(prompt, names["prompt"])}]
    elif isinstance(prompt, list) or names["prompt"] == "`src`":
        messages = _turns(prompt, parts["response"], names)
    else:
        messages = [{"role": "user", "content": as_text(prompt, names["prompt"])}]
        reply = _reply(parts["response"], names["response"], tags)
        if reply[0]["role"] == "assistant":
            messages += reply
        elif any(messages[0]["content"].strip() in turn["content"] for turn in reply):
            messages = reply  # UltraFeedback's `chosen` repeats the prompt
        else:  # the prompt asks for a dialogue
            text = text_or_json(parts["response"], names["response"])
            messages.append({"role": "assistant", "content": text})
    for gap, passage in passages:
        if "messages" in parts or isinstance(prompt, list):
            raise RowError("it has a passage beside its turns. Put that text in a user's turn")
        messages[0]["content"] = gap.join(filter(None, [messages[0]["content"], passage]))
    if "reasoning" in parts and messages and messages[-1]["role"] == "assistant":
        reasoning = passage_text(parts["reasoning"], names["reasoning"])
        is_setting = reasoning.lower() in ("on", "off", "true", "false", "low", "medium", "high")
        if not is_setting and reasoning.strip() not in messages[-1]["content"]:
            messages[-1].setdefault("reasoning_content", reasoning)
    if "turn_weights" in parts:
        _apply_turn_weights(messages, parts["turn_weights"])
    if "history" in parts:
        messages[:0] = _history(parts["history"], names["history"], tags)

    if any(message["role"] == PRETRAIN for message in messages):
        raise RowError(
            "it has the role `pretrain` among other messages. Give that text its own row"
        )
    if needs_reply or not messages:
        _check_replies(messages)
    for system in filter(None, (parts.get("system"), variables.pop("system", None))):
        message = {
            "role": "system",
            "content": read_content(system, "system", "`system`")["content"],
        }
        if messages[0]["role"] != "system":
            messages.insert(0, message)
        elif messages[0]["content"] != message["content"]:
            raise RowError("it has both `system` and another system message. Keep one")
    is_bare = names.get("tools") == "`functions`" or names.get("messages") != "`messages`"
    if "tools" in parts and (tools := read_tools(parts["tools"], is_bare and not is_chat)):
        variables["tools"] = tools
    return Conversation(
        messages,
        variables,
        from_messages=is_chat or "messages" in parts,
        remarks=frozenset([_SEVERAL_ANSWERS] if other_answers else ()),
        other_answers=tuple(other_answers),
    )


def _is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value in ([], {})


def is_message(value: Any) -> bool:
    """An extracted record may have a `role` too, but not one of a chat's."""
    speaker = (value.get("role") or value.get("from")) if isinstance(value, dict) else None
    return isinstance(speaker, str) and speaker.lower() in ROLES


def _are_messages(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return bool(items) and all(map(is_message, items))


def _is_document(message: Message) -> bool:
    is_text = message.keys() == {"role", "content"} and bool(message["content"].strip())
    return is_text and message["role"] in (PRETRAIN, "assistant")


def _apply_turn_weights(messages: list[Message], weights: list[Any]) -> None:
    """PaddleNLP's `label` says which of the turns in `src` and `tgt` are learned."""
    replies = [message for message in messages if message["role"] == "assistant"]
    if len(weights) != len(replies) or any(weight not in (0, 1) for weight in weights):
        raise RowError("its `label` must have a 0 or a 1 for each turn")
    for reply, weight in zip(replies, weights, strict=True):
        if not weight:
            reply["weight"] = 0


def check_not_a_column(prompt: Any, name: str) -> None:
    """A list of texts here is more likely a whole column than one conversation's turns."""
    if isinstance(prompt, list) and not any(isinstance(item, dict) for item in prompt):
        raise RowError(
            f"{name} is a list. Give each example its own row, or turns as `src` and `tgt`"
        )


def _turns(prompts: Any, replies: Any, names: Mapping[str, str]) -> list[Message]:
    prompts, replies = (side if isinstance(side, list) else [side] for side in (prompts, replies))
    if len(prompts) != len(replies) or not prompts:
        raise RowError(
            f"{names['prompt']} has {len(prompts)} turns and {names['response']} has "
            f"{len(replies)}. Give one of each a turn"
        )
    messages = []
    for prompt, reply in zip(prompts, replies, strict=True):
        messages.append({"role": "user", "content": as_text(prompt, names["prompt"])})
        messages.append({"role": "assistant", "content": text_or_json(reply, names["response"])})
    return messages


def _alternatives(value: Any, name: str) -> list[str]:
    """The distinct `answers` of SQuAD and its kin. Only the first has to be text."""
    value = value.get("text") if isinstance(value, dict) else value
    items = (value or [None]) if isinstance(value, list) else [value]
    first, *rest = (item.get("text") if isinstance(item, dict) else item for item in items)
    texts = [as_text(first, name)]
    for item in rest:
        with suppress(RowError):
            if (text := as_text(item, name)).strip():
                texts.append(text)
    return list(dict.fromkeys(texts))


def _reply(value: Any, name: str, tags: Mapping[str, str]) -> list[Message]:
    """A list or an object is learned as JSON, unless it is the assistant's own message."""
    if _are_messages(value):
        items = value if isinstance(value, list) else [value]
        speakers = [item.get("role") or item.get("from") for item in items]
        if {speakers[0], speakers[-1]} & {"assistant", "gpt"}:
            return read_messages(items, name, tags)
    return [{"role": "assistant", "content": text_or_json(value, name)}]


def _prompt_and_completion(
    parts: dict[str, Any], names: dict[str, str], tags: Mapping[str, str]
) -> list[Message]:
    """TRL's form, where both sides are messages and only the completion is learned."""
    before = read_messages(parts["prompt"], names["prompt"], tags)
    if (after := parts.get("response")) is None:
        return before
    if not isinstance(after, list) or not all(map(is_message, after)):
        text = text_or_json(after, names["response"])
        after = [after if is_message(after) else {"role": "assistant", "content": text}]
    return [m | {"weight": 0} for m in before] + read_messages(after, names["response"], tags)


def _history(value: Any, name: str, tags: Mapping[str, str]) -> list[Message]:
    history = as_structure(value, name)
    if isinstance(history, list) and all(isinstance(item, dict) for item in history):
        return read_messages(history, name, tags)
    if not isinstance(history, list) or any(type(p) is not list or len(p) != 2 for p in history):
        raise RowError(f"{name} must be a list of [prompt, reply] pairs")
    names = {"prompt": f"a prompt in {name}", "response": f"a reply in {name}"}
    return _turns([pair[0] for pair in history], [pair[1] for pair in history], names)


def _check_replies(messages: list[Message]) -> None:
    if not any(map(is_supervised, messages)):
        raise RowError("it has no assistant message to learn from")
    if is_supervised(messages[0]):
        raise RowError('it starts with a reply. Put a prompt first, or give it "weight": 0')
    if not any(message["content"].strip() for message in messages):
        raise RowError("all of its text is empty")
