"""A conversation's replies as tokens, each after the prompt that inference builds for it."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from llm.data.formats.rows import RowError
from llm.data.long_texts import Tokens
from llm.data.schemas.messages import Message, is_supervised

# This many replies are always rendered with their whole history.
_FIRST_REPLIES = 8
_OPENING_MESSAGES, _OPENING_CHARACTERS = 8, 200


class Span(NamedTuple):
    """A reply that lies inside a later one's prompt."""

    start: int
    end: int
    tail: Tokens


@dataclass
class Turn:
    """A reply's tokens, up to its end token, and the prompt that they follow."""

    prompt: Tokens
    reply: Tokens
    # What the template writes after the end token. The model never has to produce it.
    tail: Tokens
    # Earlier replies inside its prompt that are supervised too, in order.
    earlier: list[Span] = field(default_factory=list)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.reply)

    def first(self, count: int) -> "Turn":
        """This turn, cut after the first `count` of its replies."""
        if count > len(self.earlier):
            return self
        *earlier, (start, end, tail) = self.earlier[:count]
        return Turn(self.prompt[:start], self.prompt[start:end], tail, earlier)

    def without(self, end: int, count: int) -> "Turn":
        """Without the `count` tokens of its prompt that lie before `end`."""
        earlier = [
            span if span.start < end else Span(span.start - count, span.end - count, span.tail)
            for span in self.earlier
        ]
        return Turn(self.prompt[: end - count] + self.prompt[end:], self.reply, self.tail, earlier)

    def cut_to(self, length: int) -> "Turn":
        """Its reply is empty if none of its replies starts within that length."""
        begun = sum(span.start < length for span in self.earlier) + (len(self.prompt) < length)
        turn = self.first(max(begun, 1))
        return dataclasses.replace(turn, reply=turn.reply[: max(length - len(turn.prompt), 0)])


# Renders and tokenizes the messages, the last of which is the reply.
MakeTurn = Callable[[list[Message]], Turn]


def reply_indices(messages: Sequence[Message]) -> list[int]:
    return [index for index, message in enumerate(messages) if is_supervised(message)]


def excerpt(messages: list[Message], start: int, end: int) -> list[Message]:
    """The messages from the reply at `start` to `end`, behind a short form of the opening."""
    head: list[Message] = []
    for message in messages[: min(start, _OPENING_MESSAGES)]:
        if message["role"] == "assistant" and head and head[-1]["role"] == "user":
            break
        head.append(message | {"content": message["content"][:_OPENING_CHARACTERS]})
    return head + messages[start : end + 1]


def all_turns(messages: list[Message], make: MakeTurn) -> Iterator[Turn]:
    """Turns that together cover every reply, in order.

    Rendering each reply with its whole history would take quadratic time. So a run of replies is
    built up from short excerpts, and its last reply is rendered whole to confirm the run. Runs
    double in length. A run that is not confirmed is rendered reply by reply.
    """
    indices = reply_indices(messages)
    for index in indices[:_FIRST_REPLIES]:
        yield (turn := make(messages[: index + 1]))
    done = _FIRST_REPLIES
    while done < len(indices):
        guess = _extended(turn, messages, indices, done, make)
        run = indices[done : done + 1 + (len(guess.earlier) if guess else 0)]
        turn = make(messages[: run[-1] + 1])
        if guess and dataclasses.replace(guess, earlier=[]) == turn:
            yield guess
        else:
            yield from (make(messages[: index + 1]) for index in run[:-1])
            yield turn
        done += len(run)


def _extended(
    turn: Turn, messages: list[Message], indices: list[int], done: int, make: MakeTurn
) -> Turn | None:
    """Adds up to `done` more replies to the last of those `done`, while each only adds tokens."""
    tokens, spans = turn.prompt + turn.reply, list[Span]()
    with suppress(RowError):  # a template may refuse an excerpt, and still take the whole
        for number in range(done, min(2 * done, len(indices))):
            start, end = indices[number - 1], indices[number]
            before, after = (make(excerpt(messages, start, last)) for last in (start, end))
            if after.prompt[: before.length] != before.prompt + before.reply:
                break
            tokens += after.prompt[before.length :]
            spans.append(Span(len(tokens), len(tokens) + len(after.reply), after.tail))
            tokens += after.reply
    return Turn(tokens, [], [], spans).first(len(spans)) if spans else None


def join_turns(turns: Sequence[Turn], max_length: int) -> list[tuple[Tokens, list[bool]]]:
    """Joins turns into one sequence for as long as each prompt continues the turn before it.

    A template that rewrites history, as Qwen3's drops earlier reasoning, starts a new sequence.
    """
    sequences: list[tuple[Tokens, list[bool]]] = []
    done: Tokens = []
    for turn in turns:
        continues = done and turn.prompt[: len(done)] == done
        supervised = sequences.pop()[1][: len(done)] if continues else []
        supervised += [False] * (len(turn.prompt) - len(supervised)) + [True] * len(turn.reply)
        for start, end, _ in turn.earlier:
            supervised[start:end] = [True] * (end - start)
        done = turn.prompt + turn.reply
        tail = turn.tail[: max_length - len(done)]
        sequences.append((done + tail, supervised + [False] * len(tail)))
    return sequences
