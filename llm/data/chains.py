"""Hashes that tell which rows continue which, as in an agent's log with a row for each reply."""

import hashlib
import json
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llm.data.chat.reasoning import split_reasoning, tags_in
from llm.data.schemas.conversation import Conversation
from llm.data.schemas.messages import Message, is_supervised

# One entry for each reply before a row's last, oldest first: the row's key, and `said` until that
# reply and until the next.
HISTORY_DTYPE = np.dtype([("key", "<u8"), ("said", "<u8"), ("next", "<u8")])
# A log goes on in one way, or in a few. An opening that goes on in more is a stock one.
_MAX_BRANCHES = 8

_ENCODER = json.JSONEncoder(ensure_ascii=False, sort_keys=True, default=str)


class ChatHashes(NamedTuple):
    """For each reply up to the last that is learned, hashes of the conversation until then."""

    # Of all that the tokens may depend on.
    exact: tuple[int, ...] = ()
    # Of the texts and tool calls alone. A log often drops the reasoning of earlier replies.
    said: tuple[int, ...] = ()

    @classmethod
    def of(cls, conversation: Conversation) -> "ChatHashes":
        exact, said = _RunningHash(), _RunningHash()
        exact.add(conversation.variables)
        count = 0
        for message in conversation.messages:
            exact.add(message | {"weight": None})
            said.add(_what_is_said(message))
            if message["role"] == "assistant":
                exact.mark()
                said.mark()
                count = len(said.marks) if is_supervised(message) else count
        return cls(tuple(exact.marks[:count]), tuple(said.marks[:count]))

    def last_two(self) -> tuple[int, ...]:
        """`exact_before`, `exact`, `said_before` and `said` of a block's index. 0 means none."""
        return (0, 0, *self.exact)[-2:] + (0, 0, *self.said)[-2:]


def stock_openings(history: NDArray[Any]) -> NDArray[np.uint64]:
    """The `said` of each start that many conversations share, such as a greeting or few shots.

    A row that has nothing more than such a start does not make one chain of them.
    """
    branches = history["said"][np.unique(history["next"], return_index=True)[1]]
    said, counts = np.unique(branches, return_counts=True)
    return said[counts > _MAX_BRANCHES]


class _RunningHash:
    def __init__(self) -> None:
        self._state = hashlib.blake2b(digest_size=8)
        self.marks: list[int] = []

    def add(self, value: Any) -> None:
        self._state.update(_ENCODER.encode(value).encode())

    def mark(self) -> None:
        self.marks.append(int.from_bytes(self._state.digest(), "little"))


def _what_is_said(message: Message) -> list[Any]:
    text = message["content"]
    if message["role"] == "assistant":
        text = split_reasoning(message, tags_in(text)).answer
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return [message["role"], text.strip(), calls]
