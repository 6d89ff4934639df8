"""Reads rows of which only the prompt is needed, because the model samples its own replies."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from llm.data.formats.rows import RowError
from llm.data.preference.rows import PreferenceRow
from llm.data.schemas.conversation import Conversation
from llm.data.schemas.known_keys import SHAPES
from llm.data.schemas.passages_and_choices import text_or_json
from llm.data.schemas.row_schema import RowSchema
from llm.data.schemas.transforms import supervise_last_reply_only
from llm.data.schemas.values import normalize_key, with_normalized_keys

# An example needs a reply, to show where the chat template starts one. It is never learned.
_STAND_IN = {"role": "assistant", "content": "x"}
# The end of such a row's shape, in a split's account.
WITHOUT_ANSWER = " without an answer"
_REPLY_KEYS = {shape["response"] for shape in SHAPES if "response" in shape}
# Where a row whose prompt is a list of messages has its answer.
_ANSWER_KEYS = ("solution", "answer", "ground_truth")


@dataclass
class PromptRow(PreferenceRow):
    """Its messages end with the row's answer, if it has one, and else with the stand-in."""

    has_answer: bool = False

    @property
    def prompt(self) -> list[dict[str, Any]]:
        return self.messages[:-1]

    @property
    def answer(self) -> str | None:
        return self.messages[-1]["content"] if self.has_answer else None

    @property
    def answers(self) -> list[str]:
        """Every answer that is right."""
        return [] if self.answer is None else [self.answer, *self.other_answers]


@dataclass(frozen=True)
class PromptSchema(RowSchema):
    """Takes any row that supervised tuning takes, with or without its last reply."""

    needs_reply: bool = False

    def read(self, record: Any) -> PromptRow:
        read = self._read_leniently(record)
        if read.tokenized:
            raise RowError("it is already tokenized, and this stage needs the prompt as text")
        messages = read.messages or [{"role": "user", "content": read.text}]
        answer = self._separate_answer(record)
        # In TRL's rows, a reply at the end of `prompt` is one for the model to continue.
        if messages[-1]["role"] == "assistant" and read.shape != "prompt":
            answer, messages = answer or messages[-1]["content"], messages[:-1]
        if not any(message["content"].strip() for message in messages):
            raise RowError("its prompt is empty")
        if messages[-1]["role"] == "assistant":
            raise RowError("its prompt ends with a reply. End it with the user's message")
        reply = _STAND_IN if answer is None else _STAND_IN | {"content": answer}
        asked = dataclasses.replace(
            read,
            text=None,
            messages=supervise_last_reply_only([*messages, _STAND_IN]),
            remarks=frozenset(),  # they are about the answer that would be learned
        )
        # Every other column goes to the reward functions.
        own: dict[str, Any] = vars(asked) | {
            "messages": [*messages, reply],
            "unread_keys": frozenset(),
        }
        own["shape"] += WITHOUT_ANSWER if answer is None else ""
        return PromptRow(
            **own, replies=[asked], is_plain_text=not read.messages, has_answer=answer is not None
        )

    def _read_leniently(self, record: Any) -> Conversation:
        """An answer that only a reward function reads, such as test cases, need not be text."""
        try:
            return super().read(record)
        except RowError:
            if not isinstance(record, dict):
                raise
            rest = {k: v for k, v in record.items() if normalize_key(str(k)) not in _REPLY_KEYS}
            return super().read(rest)

    def _separate_answer(self, record: Any) -> str | None:
        row = with_normalized_keys(record) if isinstance(record, dict) else {}
        keys = self._mapped("response").values() or _ANSWER_KEYS
        is_found = any(key in row for key in ("messages", "conversations"))
        if is_found or row.keys().isdisjoint(_REPLY_KEYS):
            return next((text_or_json(row[key], f"`{key}`") for key in keys if key in row), None)
        return None
