"""`Predictor`: generates replies to prompts, which it builds as training does."""

import dataclasses
import json
import logging
import os
from collections.abc import Callable, Mapping, Sequence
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

logger = logging.getLogger(__name__)

_DEFAULT_MAX_NEW_TOKENS = 512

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
        return self.complete(self.repeated(self._build(rows)))

    def stream(self, prompt: PromptLike, on_text: Callable[[str], None]) -> Reply:
        """Hands each piece of the reply to `on_text`. A chat's earlier turns are not run again."""
        if self.args.num_return_sequences > 1:
            raise InputError("stream gives one reply. For num_return_sequences, call generate.")
        return self.complete(self._build([prompt]), on_text=on_text)[0]

    def repeated(self, prompts: Sequence[Prompt]) -> list[Prompt]:
        """Each prompt once for every sample that the arguments ask for."""
        return [prompt for prompt in prompts for _ in range(self.args.num_return_sequences)]

    def complete(
        self,
        prompts: Sequence[Prompt],
        on_done: Callable[[int, Reply], object] = lambda *_: None,
        on_text: Callable[[str], None] | None = None,
        known: Mapping[int, Reply] | None = None,
    ) -> list[Reply]:
        """`on_done` gets each reply with its prompt's index. Those in `known` are reused.

        Prompts are numbered across calls, so asking again draws a new sample.
        """
        engine, replies = self.engine, dict(known or {})
        first = self._numbers.take(len(prompts))
        if cut := sum(prompt.truncated for prompt in prompts):
            logger.warning(
                f"{cut:,} of {len(prompts):,} prompts are shortened, since the model takes only "
                f"{engine.positions:,} tokens."
            )
        requests = [
            self.responder.request(number, prompt, self.max_new_tokens)
            for number, prompt in enumerate(prompts, first)
            if number - first not in replies
        ]

        def finish(number: int, reply: Reply) -> None:
            index = number - first
            replies[index] = dataclasses.replace(reply, prompt_truncated=prompts[index].truncated)
            on_done(index, replies[index])

        respond(engine, requests, finish, on_text)
        unfinished = sum(reply.finish_reason == "length" for reply in replies.values())
        if unfinished and self.args.json_schema is not None:
            logger.warning(
                f"{unfinished:,} of {len(prompts):,} replies reached max_new_tokens, so their JSON "
                "may be incomplete. Raise it, or add maxLength and maxItems to the schema."
            )
        return [replies[index] for index in range(len(prompts))]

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
