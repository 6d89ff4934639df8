"""Recognises a row's schema (Alpaca, ShareGPT, OpenAI, ...) and reads it as a conversation."""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from llm.data.formats.rows import RowError, suggest_columns
from llm.data.schemas import ratings
from llm.data.schemas.column_formats import fields_of, format_columns, source_key
from llm.data.schemas.conversation import Conversation, check_not_a_column, read_conversation
from llm.data.schemas.known_keys import (
    MEDIA_KEYS,
    OPTIONAL_KEYS,
    OTHER_MESSAGE_KEYS,
    PROMPT_ONLY,
    SHAPES,
    USUAL_SHAPES,
    Shape,
)
from llm.data.schemas.passages_and_choices import (
    CHOICES_KEYS,
    PASSAGE_KEYS,
    QUESTION_KEYS,
    choice_columns,
    choices_text,
    is_settings,
    passage_text,
)
from llm.data.schemas.tokenized import TOKENIZED_KEYS, read_tokenized
from llm.data.schemas.values import as_text, normalize_key, with_normalized_keys

_CHAT_KEYS = {key for shape in USUAL_SHAPES for key in shape.values()}
# An answer must not be learned without these, so they are read even where `columns` omits them.
_QUESTION_PARTS = ("query", "context")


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
        keys = {normalize_key(name[:200]) for name in names}
        for column in self._formats:
            if all(source_key(field, keys) for field in fields_of(column)):
                keys.add(normalize_key(column))
        # A preference table counts, so that its rows get the error that says what they are.
        return self._shape(keys) is not None or len(ratings.preference_keys(keys)) > 1

    def has_shape(self, row: Mapping[str, Any]) -> bool:
        return bool(self._formats or self._shape(row))

    def read(self, record: Any) -> Conversation:
        """The conversation of one row. Raises `RowError` if the row cannot be learned."""
        if isinstance(record, list):
            record = {"messages": record}
        if not isinstance(record, dict):
            raise RowError("each row must be a JSON object, or a list of messages")
        row = with_normalized_keys(record)
        used = self._add_formatted(row, record) if self._formats else set()
        filled = [key for key, value in row.items() if value not in ("", [])]
        shape = self._shape(filled, row) or self._shape(row)
        if shape is None and not self.columns:
            lists = (key for key in OTHER_MESSAGE_KEYS if isinstance(row.get(key), list))
            shape = next(({"messages": key} for key in lists), None)
        if shape is None:
            raise self._missing_keys_error(row)
        if media := [key for key in MEDIA_KEYS if key in filled]:
            raise RowError(f"it has `{media[0]}`, and only text can be trained on")

        keys = shape | self._optional(shape, row)
        parts = {part: row[key] for part, key in keys.items() if key in row}
        names = {part: f"`{key}`" for part, key in keys.items()}
        used |= set(keys.values())
        unread = {key: row[key] for key in filled if key not in used}
        if "tokens" in shape:
            read, used = Conversation([], tokenized=read_tokenized(row)), used | TOKENIZED_KEYS
        elif "text" in shape:
            if self.needs_reply and "text" not in self.columns:
                if sides := ratings.preference_keys(unread):
                    raise ratings.preference_error(sides)
                ratings.check_not_classified(unread)
            read = Conversation([], text=as_text(parts["text"], names["text"]))
            if not (read.text or "").strip():
                raise RowError(f"{names['text']} is empty")
        else:
            if self.needs_reply:
                self._check_is_good_reply(parts, unread)
            if keys.get("prompt", "src") != "src" and "prompt" not in self.columns:
                check_not_a_column(parts["prompt"], names["prompt"])
            if keys.get("prompt") == "src" and isinstance(unread.get("label"), list):
                parts["turn_weights"], used = unread["label"], used | {"label"}
            read = read_conversation(parts, names, self.tags, self.needs_reply)
            used |= self._complete_question(read, unread)
        read.shape = "/".join(shape.values())
        read.keys = frozenset(row)
        read.unread_keys = frozenset(filled) - used
        return read

    @functools.cached_property
    def _formats(self) -> list[str]:
        """The values of `columns` that are format strings."""
        return [column for column in self.columns.values() if fields_of(column)]

    def _add_formatted(self, row: dict[str, Any], record: dict[str, Any]) -> set[str]:
        """Adds each format string's text to the row as a column. Returns the keys that it read."""
        cells, used = dict.fromkeys(map(normalize_key, record)) | row, set[str]()
        for column in self._formats:
            sources = [source_key(field, cells) for field in fields_of(column)]
            is_optional = not self.needs_reply and column == self.columns.get("response")
            if normalize_key(column) in cells or (is_optional and not all(sources)):
                continue
            if (text := format_columns(column, cells)) is not None:
                row[normalize_key(column)] = text
            used.update(filter(None, sources))
        return used

    def _check_is_good_reply(self, parts: Mapping[str, Any], unread: Mapping[str, Any]) -> None:
        if keys := ratings.preference_keys(unread):
            # The user may pick a reply, and some data sets repeat the chosen one as `messages`.
            repeats_chosen = "messages" in parts and parts["messages"] == unread.get("chosen")
            picks_messages = "messages" in self.columns and not any("chosen" in key for key in keys)
            if not (repeats_chosen or picks_messages or "response" in self.columns):
                raise ratings.preference_error(keys)
        # Beside a reply that the user has named, a number is more likely a class than a rating.
        may_be_class = "response" in self.columns and "label" not in self.columns
        ratings.check_not_rated_bad(unread, self._rating_keys, not may_be_class)

    @functools.cached_property
    def _rating_keys(self) -> Collection[str]:
        return self._mapped("label").values() if "label" in self.columns else ratings.RATING_KEYS

    def _mapped(self, *parts: str) -> dict[str, str]:
        return {part: normalize_key(self.columns[part]) for part in parts if self.columns.get(part)}

    @functools.cached_property
    def _candidates(self) -> list[Shape]:
        mapped = self._mapped("messages", "text", "prompt", "response")
        shapes = [shape | mapped for shape in SHAPES if mapped.keys() <= shape.keys()]
        if "response" in mapped:  # as when `chosen` answers a ShareGPT conversation
            shapes += [{"prompt": s["messages"]} | mapped for s in USUAL_SHAPES if "messages" in s]
        if self.needs_reply or mapped.keys() & {"messages", "text"}:
            return shapes
        unanswered = [shape | self._mapped("prompt") for shape in PROMPT_ONLY]
        chats = [shape for shape in shapes if not shape.keys() & {"text", "tokens"}]
        return [*chats, *unanswered, *(shape for shape in shapes if "text" in shape)]

    def _shape(self, keys: Collection[str], given: Collection[str] = ()) -> dict[str, str] | None:
        for shape in self._candidates:
            if all(key in keys for key in shape.values()) and len({*shape.values()}) == len(shape):
                # Half of a pair is a broken row, even if a `text` column stands beside it.
                is_fallback = "text" in shape and "text" not in self.columns
                return None if is_fallback and _CHAT_KEYS & {*keys, *given} else shape
        return None

    def _optional(self, shape: dict[str, str], row: Collection[str]) -> dict[str, str]:
        if shape.keys() & {"text", "tokens"}:
            return {}
        parts = [p for p in OPTIONAL_KEYS if "prompt" in shape or p not in ("history", "query")]
        by_name = [] if self._mapped("messages", "prompt") else parts
        by_name = [part for part in by_name if part not in self.columns]
        taken = {*shape.values(), *self._mapped(*self.columns).values()}
        keys = {
            p: k for p in by_name for k in OPTIONAL_KEYS[p][::-1] if k in row and k not in taken
        }
        return keys | self._mapped(*parts)

    def _keys_for(self, part: str, usual: Sequence[str], row: Collection[str]) -> list[str]:
        is_whole_question = self.columns.get("prompt") in self._formats
        if part in self.columns:
            usual = list(self._mapped(part).values())
        elif is_whole_question or (self.is_complete and self._mapped("messages", "prompt")):
            usual = []
        return [key for key in usual if key in row]

    def _passage_keys(self, read: Conversation, rest: Mapping[str, Any]) -> list[str]:
        if not self._mapped("messages", "prompt"):
            return [*(() if read.from_messages else QUESTION_KEYS), *PASSAGE_KEYS]
        unmapped = (OPTIONAL_KEYS[part][0] for part in _QUESTION_PARTS if part not in self.columns)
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

    def _missing_keys_error(self, row: Mapping[str, Any]) -> RowError:
        if self.needs_reply and (keys := ratings.preference_keys(row)):
            return ratings.preference_error(keys)
        has = f"It has {', '.join(row) or 'nothing'!s:.200}"
        for part, key in self._mapped("messages", "text", "prompt", "response").items():
            if key not in row:
                name = self.columns[part] if fields_of(key) else key
                return RowError(f"`{name}`, which `columns` names, is missing or empty. {has}")
        texts = [key for key, value in row.items() if isinstance(value, str)]
        advice = suggest_columns(texts if texts[1:] else list(row))
        for shape in self._candidates:
            missing = [key for key in shape.values() if key not in row]
            if 0 < len(missing) < len(shape) and (self.columns or shape in USUAL_SHAPES):
                advice = advice if row.keys() - shape.values() else "`columns` can name another key"
                return RowError(f"`{missing[0]}` is missing or empty. {has}. {advice}")
        return RowError(
            f"it has no known keys, such as `messages`, or `prompt` and `response`. {has}. {advice}"
        )
