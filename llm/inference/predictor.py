"""`Predictor`: generates replies to prompts, which it builds as training does."""

import dataclasses
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from llm.arguments import GenerateArgument
from llm.arguments.commands.generate import PromptArgument
from llm.arguments.inference import BATCH_SIZE
from llm.data.chat.prompts import Prompt, PromptBuilder
from llm.data.formats.arrow import plain_record
from llm.data.formats.rows import MAX_CHARACTERS, RowError, check_depth, is_decoded
from llm.data.schemas.conversation import Conversation
from llm.data.schemas.row_schema import RowSchema
from llm.data.schemas.saved_columns import load_saved_columns
from llm.data.sources.memory import memory_source
from llm.errors import Faults, InputError
from llm.inference.engine import Engine
from llm.inference.requests import Reply
from llm.inference.responder import Responder, respond
from llm.outputs.spool import Spool

logger = logging.getLogger(__name__)

_DEFAULT_MAX_NEW_TOKENS = 512
# How many prompts are in memory at a time. The batch runs empty only at a window's end.
_WINDOW_BATCHES, _WINDOW_TOKENS = 64, 2**19

PromptLike = str | dict[str, Any] | list[dict[str, Any]]


class _PromptCounter:
    """Numbers the prompts. A prompt's number and the seed decide its random draws."""

    total = 0

    def take(self, count: int) -> int:
        """The first of the next `count` numbers."""
        self.total += count
        return self.total - count


# Predictors without a seed share this one, so that a rebuilt one does not repeat the last's draws.
_UNSEEDED = _PromptCounter()


class Predictor:
    """Generates with any causal model or PEFT adapter. After further training, build a new one."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        args: GenerateArgument | None = None,
        *,
        batch_size: int = BATCH_SIZE,
        fast_path: bool = True,
        long_rows: str | None = None,
        repeatable: bool = False,
    ) -> None:
        """With `repeatable`, the default seed acts as one that was given in `args`."""
        PromptArgument(long_rows=long_rows)  # checks the value
        self.model, self.tokenizer, self.args = model, tokenizer, args or GenerateArgument()
        self.engine = Engine.of(model, batch_size, fast_path, tokenizer)
        self.max_new_tokens = self.args.max_new_tokens or _DEFAULT_MAX_NEW_TOKENS
        self.responder = Responder(self.engine, self.args)
        positions = self.engine.positions
        limit = positions - self.responder.min_reply_tokens
        shortened = min(positions - min(self.max_new_tokens, positions // 2), limit)
        self.prompt_builder = PromptBuilder(tokenizer, limit, shortened, long_rows == "truncate")
        self._tuned_schemas = [
            dataclasses.replace(schema, needs_reply=False)
            for schema in load_saved_columns(tokenizer, tokenizer.name_or_path or os.devnull)
        ]
        is_seeded = repeatable or self.args.was_given("seed")
        self._numbers = _PromptCounter() if is_seeded else _UNSEEDED
        for fallback in self.engine.runner.fallbacks:
            logger.warning(fallback)

    def generate(self, prompts: Sequence[PromptLike]) -> list[Reply]:
        """A prompt is a user's text, a list of messages, or a row in any training format.

        `prompts` may also be a DataFrame or a `datasets.Dataset` of such rows. With
        `num_return_sequences`, each prompt's replies follow one another in the list.
        """
        rows: Sequence[Any] = [prompts] if isinstance(prompts, str) else prompts
        if hasattr(prompts, "columns") or hasattr(prompts, "with_format"):
            rows = [row.content for row in memory_source(prompts, "prompts").rows(None)]
        return self.complete(self._build(rows))

    def stream(self, prompt: PromptLike, on_text: Callable[[str], None]) -> Reply:
        """Hands each piece of the reply to `on_text`. A chat's earlier turns are not run again."""
        if self.args.num_return_sequences > 1:
            raise InputError("stream gives one reply. For num_return_sequences, call generate.")
        return self.complete(self._build([prompt]), on_text=on_text)[0]

    def complete(
        self, prompts: Sequence[Prompt], on_text: Callable[[str], None] | None = None
    ) -> list[Reply]:
        return list(self.replies(prompts, on_text=on_text))

    def numbered(self, prompts: Iterable[Prompt]) -> Iterator[tuple[int, Prompt]]:
        """Each prompt once for every sample that the arguments ask for, with its index."""
        return enumerate(p for p in prompts for _ in range(self.args.num_return_sequences))

    def replies(
        self,
        prompts: Sequence[Prompt] | Spool[Prompt],
        on_done: Callable[[int, Prompt, Reply], object] = lambda *_: None,
        on_text: Callable[[str], None] | None = None,
        known: Callable[[int, Prompt], Reply | None] = lambda *_: None,
    ) -> Iterator[Reply]:
        """Yields the replies in the order of `numbered`, and holds only some at a time.

        `on_done` gets each new reply as it finishes. One that `known` gives is not generated.
        Prompts are numbered across calls, so asking again draws a new sample.
        """
        total, unfinished = len(prompts) * self.args.num_return_sequences, 0
        first = self._numbers.take(total)
        if cut := sum(prompt.truncated for prompt in prompts):
            logger.warning(
                f"{cut:,} of {len(prompts):,} prompts are shortened, since the model takes only "
                f"{self.engine.positions:,} tokens."
            )
        window: dict[int, Prompt] = {}
        replies: dict[int, Reply] = {}

        def finish(number: int, reply: Reply) -> None:
            prompt = window[index := number - first]
            replies[index] = dataclasses.replace(reply, prompt_truncated=prompt.truncated)
            on_done(index, prompt, replies[index])

        for window in _windows(self.numbered(prompts), self.engine.batch_size):
            replies = {n: reply for n, prompt in window.items() if (reply := known(n, prompt))}
            requests = [
                self.responder.request(first + index, prompt, self.max_new_tokens)
                for index, prompt in window.items()
                if index not in replies
            ]
            respond(self.engine, requests, finish, on_text)
            unfinished += sum(reply.finish_reason == "length" for reply in replies.values())
            if unfinished and total - 1 in window and self.args.json_schema is not None:
                logger.warning(
                    f"{unfinished:,} of {total:,} replies reached max_new_tokens, so their JSON "
                    "may be incomplete. Raise it, or add maxLength and maxItems to the schema."
                )
            yield from (replies[index] for index in window)

    def _build(self, prompts: Sequence[PromptLike]) -> list[Prompt]:
        rows, faults = [], Faults()
        for number, prompt in enumerate(prompts, 1):
            try:
                rows.append(self._conversation(prompt))
            except RowError as error:
                faults.append(f"Prompt {number}: {error}.")
        faults.raise_any()
        built = self.prompt_builder.build(rows)
        faults += [f"Prompt {n}: {p}." for n, p in enumerate(built, 1) if isinstance(p, RowError)]
        faults.raise_any()
        return [prompt for prompt in built if isinstance(prompt, Prompt)]

    def _conversation(self, prompt: PromptLike | RowError) -> Conversation:
        if isinstance(prompt, dict):
            prompt = plain_record(prompt, drops_nulls=False)
        if isinstance(prompt, RowError):
            raise prompt
        check_depth(prompt)
        text = json.dumps(prompt, ensure_ascii=False, default=str)
        if len(prompt if isinstance(prompt, str) else text) > MAX_CHARACTERS:
            raise RowError(f"it has more than {MAX_CHARACTERS:,} characters. Shorten it")
        if not is_decoded(text):
            raise RowError("it is not valid text. Give it as UTF-8")
        if not isinstance(prompt, dict):
            prompt = {"prompt" if isinstance(prompt, str) else "messages": prompt}
            return RowSchema(needs_reply=False).read(prompt)
        matching = (schema for schema in self._tuned_schemas if schema.is_header(list(prompt)))
        return next(matching, RowSchema(needs_reply=False)).read(prompt)


def _windows(prompts: Iterable[tuple[int, Prompt]], batch_size: int) -> Iterator[dict[int, Prompt]]:
    window, tokens = dict[int, Prompt](), 0
    for index, prompt in prompts:
        window[index], tokens = prompt, tokens + len(prompt.tokens)
        is_long = tokens >= _WINDOW_TOKENS and len(window) >= batch_size
        if is_long or len(window) == _WINDOW_BATCHES * batch_size:
            yield window
            window, tokens = {}, 0
    if window:
        yield window
