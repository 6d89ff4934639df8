"""Recognises a row's schema (Alpaca, ShareGPT, OpenAI, ...) and reads it as a conversation."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from llm.data.formats.rows import RowError
from llm.data.schemas.messages import (
    Message,
    as_structure,
    as_text,
    is_supervised,
    normalize_key,
    read_messages,
    read_tools,
    with_normalized_keys,
)
from llm.data.schemas.passages_and_choices import (
    CHOICES_KEYS,
    PASSAGE_KEYS,
    QUESTION_KEYS,
    choice_columns,
    choices_text,
    is_settings,
    passage_text,
    text_or_json,
)

# In order of preference. Each maps a part of a conversation to the key that holds it.
_SHAPES: list[dict[str, str]] = [
    *({"messages": key} for key in ("messages", "conversations", "conversation")),
    *(
        {"prompt": prompt, "response": response}
        for prompt, response in (
            ("src", "tgt"),
            ("instruction", "output"),
            ("instruction", "response"),
            ("prompt", "completion"),
            ("prompt", "response"),
            ("question", "answer"),
            ("question", "response"),
            ("query", "response"),
            ("input", "output"),
        )
    ),
    {"text": "text"},
]
# A row that is only to be answered needs no reply.
_PROMPT_ONLY = [{"prompt": shape["prompt"]} for shape in _SHAPES if "prompt" in shape]
_CHAT_KEYS = {key for shape in _SHAPES[:-1] for key in shape.values()}
_OPTIONAL = {
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "query": ("input",),
    "context": ("context",),
    "variables": ("chat_template_kwargs",),
}
# An answer must not be learned without these, so they are read even where `columns` omits them.
_QUESTION_PARTS = ("query", "context")
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")


@dataclass
class Conversation:
    messages: list[Message]
    # What the chat template may read besides the messages: `tools`, and a row's `context`.
    variables: dict[str, Any] = field(default_factory=dict)
    # A plain `text` row has this, and no messages.
    text: str | None = None
    from_messages: bool = False
    shape: str = ""
    keys: frozenset[str] = frozenset()
    unread_keys: frozenset[str] = frozenset()
    remarks: frozenset[str] = frozenset()


@dataclass(frozen=True)
class RowSchema:
    """A data set's own names for its columns, and for its messages' keys and roles."""

    # A part whose name is empty is not read.
    columns: Mapping[str, str] = field(default_factory=dict)
    tags: Mapping[str, str] = field(default_factory=dict)
    needs_reply: bool = True
    # In LLaMA-Factory's catalog, a map that names the prompt names all that is read.
    is_complete: bool = False

    def is_header(self, names: Sequence[str]) -> bool:
        return self._shape({normalize_key(name[:200]) for name in names}) is not None

    def read(self, record: Any) -> Conversation:
        if not isinstance(record, dict):
            raise RowError("each row must be a JSON object")
        row = with_normalized_keys(record)
        filled = [key for key, value in row.items() if value not in ("", [])]
        shape = self._shape(filled, row) or self._shape(row)
        if shape is None:
            raise RowError(self._explain_missing_keys(row))
        if media := [key for key in _MEDIA if key in filled]:
            raise RowError(f"it has `{media[0]}`, and only text can be trained on")

        keys = shape | self._optional(shape, row)
        parts = {part: row[key] for part, key in keys.items() if key in row}
        names = {part: f"`{key}`" for part, key in keys.items()}
        used = set(keys.values())
        if "text" in shape:
            read = Conversation([], text=as_text(parts["text"], names["text"]))
            if not (read.text or "").strip():
                raise RowError(f"{names['text']} is empty")
        else:
            if keys.get("prompt", "src") != "src" and "prompt" not in self.columns:
                _check_not_a_column(parts["prompt"], names["prompt"])
            read = _conversation(parts, names, self.tags, self.needs_reply)
            used |= self._complete_question(read, {k: row[k] for k in filled if k not in used})
        read.shape = "/".join(shape.values())
        read.keys = frozenset(row)
        read.unread_keys = frozenset(filled) - used
        return read

    def _mapped(self, *parts: str) -> dict[str, str]:
        return {part: normalize_key(self.columns[part]) for part in parts if self.columns.get(part)}

    def _candidates(self) -> list[dict[str, str]]:
        mapped = self._mapped("messages", "text", "prompt", "response")
        shapes = [shape | mapped for shape in _SHAPES if mapped.keys() <= shape.keys()]
        if self.needs_reply or mapped.keys() & {"messages", "text"}:
            return shapes
        unanswered = [shape | self._mapped("prompt") for shape in _PROMPT_ONLY]
        return sorted([*shapes, *unanswered], key=lambda shape: "text" in shape)

    def _shape(self, keys: Collection[str], given: Collection[str] = ()) -> dict[str, str] | None:
        for shape in self._candidates() if self.columns or not self.needs_reply else _SHAPES:
            if all(key in keys for key in shape.values()) and len({*shape.values()}) == len(shape):
                # Half of a pair is a broken row, even if a `text` column stands beside it.
                is_fallback = "text" in shape and "text" not in self.columns
                return None if is_fallback and _CHAT_KEYS & {*keys, *given} else shape
        return None

    def _optional(self, shape: dict[str, str], row: Collection[str]) -> dict[str, str]:
        if "text" in shape:
            return {}
        parts = [p for p in _OPTIONAL if "prompt" in shape or p not in ("history", "query")]
        by_name = [] if self._mapped("messages", "prompt") else parts
        by_name = [part for part in by_name if part not in self.columns]
        taken = {*shape.values(), *self._mapped(*self.columns).values()}
        keys = {p: k for p in by_name for k in _OPTIONAL[p][::-1] if k in row and k not in taken}
        return keys | self._mapped(*parts)

    def _keys_for(self, part: str, usual: Sequence[str], row: Collection[str]) -> list[str]:
        if part in self.columns:
            usual = list(self._mapped(part).values())
        elif self.is_complete and self._mapped("messages", "prompt"):
            usual = []
        return [key for key in usual if key in row]

    def _passage_keys(self, read: Conversation, rest: Mapping[str, Any]) -> list[str]:
        if not self._mapped("messages", "prompt"):
            return [*(() if read.from_messages else QUESTION_KEYS), *PASSAGE_KEYS]
        unmapped = (_OPTIONAL[part][0] for part in _QUESTION_PARTS if part not in self.columns)
        return [*(key for key in unmapped if not isinstance(rest.get(key), dict)), *PASSAGE_KEYS]

    def _complete_question(self, read: Conversation, rest: Mapping[str, Any]) -> set[str]:
        """Adds the passages and choices among a row's other keys, and returns their keys."""
        questions = [message for message in read.messages if message["role"] == "user"]
        if not (rest and questions):
            return set()
        asked = "\n".join(m["content"] for m in read.messages if m["role"] != "assistant")
        additions = {}
        for key in self._keys_for("passage", self._passage_keys(read, rest), rest):
            text = passage_text(rest[key], f"`{key}`")
            additions[key] = "" if text.strip() in asked else f"\n\n{text}"
        columns = {} if "choices" in self.columns else choice_columns(rest)
        listed = {key: rest[key] for key in self._keys_for("choices", CHOICES_KEYS, rest)}
        listed = {key: value for key, value in listed.items() if not is_settings(value)}
        if not listed and (keys := self._keys_for("choices", list(columns.values()), rest)):
            listed = {keys[0]: {letter: rest[key] for letter, key in columns.items()}}
            additions |= dict.fromkeys(keys, "")
        for key, value in list(listed.items())[:1]:
            text = choices_text(value, f"`{key}`", asked, read.messages[-1]["content"])
            additions[key] = text and f"\n{text}"
        if read.from_messages and any(additions.values()):
            key = next(filter(additions.get, additions))
            part = "choices" if key in listed else "passage"
            raise RowError(
                f"it has `{key}` beside its messages. Put that text in a user's message; or, if it "
                f'is not part of the question, set columns to {{"{part}": null}}'
            )
        questions[-1]["content"] += "".join(additions.values())
        return set(additions)

    def _explain_missing_keys(self, row: Collection[str]) -> str:
        has = f"It has {', '.join(row) or 'nothing'!s:.200}"
        mapped = self._mapped("messages", "text", "prompt", "response")
        if missing := [key for key in mapped.values() if key not in row]:
            return f"`{missing[0]}`, which `columns` names, is missing or empty. {has}"
        for shape in self._candidates():
            missing = [key for key in shape.values() if key not in row]
            if len(missing) < len(shape) and missing:
                return f"`{missing[0]}` is missing or empty. {has}. `columns` can name another key"
        return (
            f"it has no known keys, such as `messages` or `src` and `tgt`. {has}. Name "
            'your own keys: --columns \'{"prompt": "KEY", "response": "KEY"}\''
        )


def _conversation(
    parts: dict[str, Any], names: dict[str, str], tags: Mapping[str, str], needs_reply: bool
) -> Conversation:
    parts = {p: v for p, v in parts.items() if p not in _OPTIONAL or v not in ("", [], {})}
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

    prompt = parts.get("prompt")
    is_chat = isinstance(prompt, list) and any(isinstance(item, dict) for item in prompt)
    if "messages" in parts:
        messages = read_messages(parts["messages"], names["messages"], tags)
    elif is_chat:
        messages = _prompt_and_completion(parts, names, tags)
    elif "response" not in parts:
        messages = [{"role": "user", "content": as_text(prompt, names["prompt"])}]
    elif isinstance(prompt, list) or names["prompt"] == "`src`":
        messages = _turns(prompt, parts["response"], names)
    else:
        messages = [{"role": "user", "content": as_text(prompt, names["prompt"])}]
        messages += _reply(parts["response"], names["response"], tags)
    for gap, passage in passages:
        if "messages" in parts or isinstance(prompt, list):
            raise RowError("it has a passage beside its turns. Put that text in a user's turn")
        messages[0]["content"] = gap.join(filter(None, [messages[0]["content"], passage]))
    if "history" in parts:
        messages[:0] = _history(parts["history"], names["history"], tags)

    if needs_reply or not messages:
        _check_replies(messages)
    for system in filter(None, (parts.get("system"), variables.pop("system", None))):
        message = {"role": "system", "content": as_text(system, "`system`")}
        if messages[0]["role"] != "system":
            messages.insert(0, message)
        elif messages[0]["content"] != message["content"]:
            raise RowError("it has both `system` and another system message. Keep one")
    is_bare = names.get("tools") == "`functions`" or names.get("messages") != "`messages`"
    if "tools" in parts and (tools := read_tools(parts["tools"], is_bare and not is_chat)):
        variables["tools"] = tools
    return Conversation(messages, variables, from_messages=is_chat or "messages" in parts)


def _check_not_a_column(prompt: Any, name: str) -> None:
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
        messages.append({"role": "assistant", "content": as_text(reply, names["response"])})
    return messages


def _reply(value: Any, name: str, tags: Mapping[str, str]) -> list[Message]:
    """A list or an object is learned as JSON, unless it is the assistant's own message."""
    items = value if isinstance(value, list) else [value]
    if items and isinstance(items[0], dict) and items[0].get("role") == "assistant":
        return read_messages(items, name, tags)
    return [{"role": "assistant", "content": text_or_json(value, name)}]


def _prompt_and_completion(
    parts: dict[str, Any], names: dict[str, str], tags: Mapping[str, str]
) -> list[Message]:
    """TRL's form, where both sides are messages and only the completion is learned."""
    before = read_messages(parts["prompt"], names["prompt"], tags)
    if (after := parts.get("response")) is None:
        return before
    after = after if isinstance(after, list) else [{"role": "assistant", "content": after}]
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
