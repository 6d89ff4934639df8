"""Reads the preference rows of TRL, LLaMA-Factory, PaddleNLP and ms-swift."""

import dataclasses
import functools
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from llm.arguments.stages import STAGES, RowKind
from llm.data.formats.rows import RowError
from llm.data.schemas.conversation import Conversation, is_message
from llm.data.schemas.messages import Message, is_supervised, read_messages
from llm.data.schemas.passages_and_choices import text_or_json
from llm.data.schemas.ratings import RATING_KEYS
from llm.data.schemas.row_schema import RowSchema
from llm.data.schemas.transforms import supervise_last_reply_only
from llm.data.schemas.values import as_structure, as_text, normalize_key, with_normalized_keys
from llm.errors import InputError

OWN_COLUMNS = ("chosen", "rejected", "margin", "label")
_PAIR_KEYS = (
    *(
        ("chosen" + end, "rejected" + end)
        for end in ("", "_response", "_messages", "_reply", "_answer")
    ),
    ("response_j", "response_k"),
)
_RATINGS = {"true": 1, "1": 1, "1.0": 1, "false": -1, "0": -1, "0.0": -1, "-1": -1}
# How a table's cell starts if it holds messages, as JSON or as Python prints them.
_MESSAGES_IN_CELL = re.compile(r"""\s*\[?\s*\{\s*["'](role|from|content)["']\s*:""")


@dataclass
class PreferenceRow(Conversation):
    """Its own fields are those of its first reply's conversation."""

    # The prompt with each reply, the chosen one first. Only the reply is supervised.
    replies: list[Conversation] = field(default_factory=list)
    # Of a pair: by how much a reward model should prefer the chosen reply.
    margin: float = 0.0
    # 1 for a good reply and -1 for a bad one. A reply past the last rating is for KTO's baseline.
    ratings: tuple[int, ...] = ()
    # Whether the prompt is text to continue, which no chat template is applied to.
    is_plain_text: bool = False

    @property
    def prompt(self) -> list[Message]:
        return self.messages[: next(i for i, m in enumerate(self.messages) if is_supervised(m))]


@dataclass(frozen=True)
class PreferenceSchema(RowSchema):
    kind: RowKind = "pairs"
    # A reward model can score a reply that has no rival.
    allows_single_replies: bool = False

    def is_header(self, names: Sequence[str]) -> bool:
        keys = {normalize_key(name[:200]) for name in names}
        return bool(self._pair_keys(keys)) or self._supervised.is_header(names)

    def read(self, record: Any) -> PreferenceRow:
        if not isinstance(record, dict):
            raise RowError("each row must be a JSON object")
        row = with_normalized_keys(record)
        read = self._read(dict(row))
        read.keys = frozenset(row)
        for reply, name in zip(read.replies, ("chosen", "rejected"), strict=False):
            if not any(
                _says_something(message) for message in reply.messages if is_supervised(message)
            ):
                raise RowError(
                    f"its {name} reply is empty" if read.replies[1:] else "its reply is empty"
                )
        if read.replies[1:] and read.replies[0].messages == read.replies[1].messages:
            raise RowError("its two replies are the same")
        return read

    def _read(self, row: dict[str, Any]) -> PreferenceRow:
        """Removes the keys that it reads itself. The rest describe the prompt."""
        if "sort" in row and "src" in row:
            return self._read_paddlenlp(row)
        if keys := self._pair_keys(row):
            margin = (
                _number(row.pop(self._key("margin"), 0), "`margin`") if self.kind == "pairs" else 0
            )
            read = self._read_pair(row, *keys)
            read.margin, read.ratings = margin, (1, -1) if self.kind == "ratings" else ()
            return read
        rating_keys = [self._key("label")] if "label" in self.columns else RATING_KEYS
        key = next((key for key in rating_keys if key in row), None)
        if self.kind == "ratings" and key:
            rating = _rating(row.pop(key), f"`{key}`")
            return _row_of([self._read_reply(row)], ratings=(rating,))
        if self.allows_single_replies:
            return _row_of([self._read_reply({k: v for k, v in row.items() if k != key})])
        wanted, columns = "`chosen` and `rejected`", '{"chosen": "KEY", "rejected": "KEY"}'
        if self.kind == "ratings":
            wanted, columns = "a `label` that is true or false", '{"label": "KEY"}'
        advice = "Set stage to kto" if key else f"Name your own keys with --columns '{columns}'"
        raise RowError(
            f"this stage needs {wanted}. It has {', '.join(row) or 'nothing'!s:.200}. {advice}"
        )

    def _read_reply(self, row: dict[str, Any]) -> Conversation:
        read = self._supervised.read(row)
        if not read.messages:
            raise RowError("it needs a prompt and a reply")
        if not isinstance(row.get("prompt"), list):  # then all of `completion` is the reply
            read.messages = supervise_last_reply_only(read.messages)
        return read

    def _read_pair(
        self, row: dict[str, Any], chosen_key: str | None, rejected_key: str
    ) -> PreferenceRow:
        values = {key: row.pop(key) for key in (chosen_key, rejected_key) if key}
        given = [self._messages(value, f"`{key}`") for key, value in values.items()]
        is_plain_text = False
        if all(messages[0]["role"] != "assistant" for messages in given) and chosen_key:
            # Each is a whole conversation. Any `prompt` or `messages` beside them only repeats it.
            rest = {key: value for key, value in row.items() if key != self._key("prompt")}
            base = self._conversations.read(rest | {"messages": values[chosen_key]})
            system = base.messages[: len(base.messages) - len(given[0])]
            sides = [system + messages for messages in given]
        elif chosen_key and not self._prompts.has_shape(row):
            # Each is a whole text, as in Anthropic's HH data.
            prompt, *replies = _split_texts([as_text(v, f"`{k}`") for k, v in values.items()])
            base = Conversation([], unread_keys=frozenset(row))
            sides = [[_message("user", prompt), _message("assistant", reply)] for reply in replies]
            is_plain_text = True
        else:
            base = self._prompts.read(row)
            if not base.messages:
                raise RowError("it has no prompt")
            # ms-swift keeps the chosen reply where supervised data has it.
            own = base.messages[-1:] if base.messages[-1]["role"] == "assistant" else []
            if not (chosen_key or own):
                raise RowError(f"it has `{rejected_key}`, and no chosen reply")
            before = base.messages[: len(base.messages) - len(own)]
            sides = [before + reply for reply in (given if chosen_key else [own, *given])]
        base.shape = "/".join(values)
        return _row_of(_with_replies(base, sides), is_plain_text=is_plain_text)

    def _read_paddlenlp(self, row: dict[str, Any]) -> PreferenceRow:
        """`src` has one more turn than `tgt`. `sort` ranks the two texts in `response`."""
        replies, ranks = (
            as_structure(row.pop(key, []), f"`{key}`") for key in ("response", "sort")
        )
        sizes = (1, 2) if self.kind == "ratings" else (2,)
        if not (
            isinstance(replies, list)
            and isinstance(ranks, list)
            and len(replies) == len(ranks) in sizes
        ):
            raise RowError("`response` and `sort` must be lists of two replies and of their ranks")
        earlier = row.pop("tgt", [])
        earlier = earlier if isinstance(earlier, list) else [earlier]
        sides = [self._read_reply(row | {"tgt": [*earlier, reply]}) for reply in replies]
        sides[0].shape = "src/tgt/response/sort"
        if self.kind == "ratings":  # the second reply is a sample for the baseline
            return _row_of(sides, ratings=(_rating(ranks[0], "the first entry of `sort`"),))
        first, second = (_number(rank, "each entry of `sort`") for rank in ranks)
        if first == second:
            raise RowError("`sort` ranks its two replies the same")
        sides[1].shape = sides[0].shape
        return _row_of(sides if first > second else sides[::-1])

    def _messages(self, value: Any, name: str) -> list[Message]:
        if isinstance(value, str) and _MESSAGES_IN_CELL.match(value):
            value = as_structure(value, name)
        items = value if isinstance(value, list) else [value]
        is_tagged = all(
            isinstance(item, dict) and self.tags.get("role_tag") in item for item in items
        )
        if items and (is_tagged or all(map(is_message, items))):
            return read_messages(items, name, self.tags)
        return [_message("assistant", text_or_json(value, name) if items else "")]

    def _pair_keys(self, keys: Any) -> tuple[str | None, str] | None:
        """The keys of the chosen and the rejected reply. ms-swift has none for the chosen one."""
        for pair in ((self._key("chosen"), self._key("rejected")), *_PAIR_KEYS):
            if all(key in keys for key in pair):
                return pair
        return (None, "rejected_response") if "rejected_response" in keys else None

    def _key(self, part: str) -> str:
        return normalize_key(self.columns.get(part, part))

    @functools.cached_property
    def _supervised(self) -> RowSchema:
        columns = {part: key for part, key in self.columns.items() if part not in OWN_COLUMNS}
        return RowSchema(columns, self.tags, is_complete=self.is_complete)

    @functools.cached_property
    def _conversations(self) -> RowSchema:
        columns = {part: key for part, key in self.columns.items() if part in ("system", "tools")}
        return RowSchema(columns, self.tags, needs_reply=False)

    @functools.cached_property
    def _prompts(self) -> RowSchema:
        return dataclasses.replace(self._supervised, needs_reply=False)


def schema_for(schema: RowSchema, stage: str, split: str) -> RowSchema:
    """The schema with which this stage reads a split."""
    spec = STAGES[stage]
    if spec.rows == "conversations":
        if schema.columns.keys() & {"chosen", "rejected"}:
            raise InputError(
                "The data's columns name `chosen` and `rejected` replies. Set stage to dpo or rm "
                "to train on such pairs."
            )
        return schema
    return PreferenceSchema(
        schema.columns,
        schema.tags,
        is_complete=schema.is_complete,
        kind=spec.rows,
        allows_single_replies=spec.trains_reward_model and split == "test",
    )


def _row_of(replies: list[Conversation], **fields: Any) -> PreferenceRow:
    return PreferenceRow(**vars(replies[0]), replies=replies, **fields)


def _with_replies(base: Conversation, sides: list[list[Message]]) -> list[Conversation]:
    """The messages that both sides start with are the prompt, and are not supervised."""
    chosen, rejected = sides
    if chosen == rejected:
        raise RowError("its two replies are the same")
    common = next(
        (i for i, pair in enumerate(zip(chosen, rejected, strict=False)) if pair[0] != pair[1]),
        None,
    )
    if not common or any(side[common]["role"] != "assistant" for side in sides):
        raise RowError(
            "its two conversations must have the same prompt, and then differ in a reply"
        )
    prompt = [m | {"weight": 0} if is_supervised(m) else m for m in chosen[:common]]
    return [dataclasses.replace(base, messages=prompt + side[common:]) for side in sides]


def _split_texts(texts: list[str]) -> list[str]:
    """The texts' common start, up to the last space in it, and then the rest of each."""
    if texts[0] == texts[1]:
        raise RowError("its two replies are the same")
    common = os.path.commonprefix(texts)  # noqa: RUF071
    length = len(re.sub(r"\s+\S*$", "", common[-200:])) + len(common[:-200])
    if not common[:length].strip():
        raise RowError("it has no prompt, and its replies do not start with one. Add a `prompt`")
    return [common[:length], *(text[length:] for text in texts)]


def _message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _says_something(message: Message) -> bool:
    return bool(message["content"].strip() or message.keys() & {"tool_calls", "reasoning_content"})


def _rating(value: Any, name: str) -> int:
    if (rating := _RATINGS.get(as_text(value, name).strip().lower())) is None:
        raise RowError(f"{name} must be true or false, or 1 or 0")
    return rating


def _number(value: Any, name: str) -> float:
    try:
        if math.isfinite(number := float(as_text(value, name) or 0)):
            return number
    except ValueError:
        pass
    raise RowError(f"{name} must be a number")
