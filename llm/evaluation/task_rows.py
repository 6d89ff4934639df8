"""Turns the user's data into `TaskRow`s: prompts, with their references and where they are from."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from llm.data import Examples, text_windows
from llm.data.chat.encoder import Tokens
from llm.data.chat.prompts import Prompt, PromptBuilder
from llm.data.chat.templates import stop_tokens
from llm.data.examples import DatasetPart, Example
from llm.data.formats.json_text import record_of
from llm.data.schemas.conversation import Conversation
from llm.data.schemas.messages import is_supervised
from llm.data.schemas.values import normalize_key
from llm.errors import InputError
from llm.inference.detokenizer import decode
from llm.inference.reasoning import answer_prefix, without_reasoning

_ID_KEY = re.compile(r"(.*_)?(id|uid|uuid)")


@dataclass(frozen=True)
class TaskRow:
    """One row of the user's data: what the model is asked, and what it should answer."""

    prompt: Prompt
    prompt_text: str
    # Without any reasoning.
    reference: str
    # The tokens of the whole reference, with any reasoning.
    reference_length: int
    # The file and the line in words, and the line alone. Data without lines gives its row number.
    source: str
    line: int
    # The row as it is in the data, if it can be read again.
    record: Any = None
    # Further answers that are just as right.
    other_references: tuple[str, ...] = ()

    @property
    def references(self) -> tuple[str, ...]:
        return self.reference, *self.other_references


def row_id(record: Any) -> Any:
    """The value of a row's `id` column, or else of its first one named like `ticket_id`."""
    values = (
        {normalize_key(str(k)): v for k, v in record.items()} if isinstance(record, dict) else {}
    )
    return values.get("id", next((v for k, v in values.items() if _ID_KEY.fullmatch(k)), None))


def reference_of(conversation: Conversation, builder: PromptBuilder) -> tuple[str, int]:
    """The reference that a conversation ends with, and its length in tokens."""
    reply = conversation.messages[-1]
    tokens = builder.reply_tokens(reply, conversation.variables)
    return _reference(builder.encoder.tokenizer, tokens, reply), len(tokens)


def other_references_of(conversation: Conversation) -> tuple[str, ...]:
    return tuple(map(without_reasoning, conversation.other_answers))


def rows_of_examples(examples: Examples, tokenizer: Any) -> list[TaskRow]:
    """One for each row of data that has a prompt. The prompt's tokens are those of training."""
    rows = []
    for part in examples.parts:
        own, index, records = (
            Examples(examples.args, [part]),
            part.block.index,
            records_of(part, examples),
        )
        for number, entry in enumerate(index):
            # Some templates make an example of each turn. Only the row's last reply is scored.
            is_last = number + 1 == len(index) or index[number + 1]["row"] != entry["row"]
            if not (is_last and (split := _split_at_last_reply(own.example(number), own))):
                continue
            prompt, reply = split
            record, text, message = records.get(int(entry["row"])), None, None
            others: tuple[str, ...] = ()
            # If a row lost its end, only the tokens tell which reply is now the last.
            lost_end = entry["cut"] and examples.args.long_rows == "balance"
            if record is not None and part.source and not lost_end:
                conversation = part.source.schema.read(record)
                text, message = _last_exchange(conversation)
                others = other_references_of(conversation)
            rows.append(
                TaskRow(
                    Prompt(prompt, truncated=bool(entry["cut"])),
                    decode(tokenizer, prompt, special=True) if text is None else text,
                    _reference(tokenizer, reply, message),
                    len(reply),
                    part.where(entry),
                    int(entry["line"] or entry["item"]),
                    record,
                    others,
                )
            )
    return rows


def has_prompts(examples: Examples) -> bool:
    if examples.args.train_on_prompt:
        return False
    return any(_split_at_last_reply(examples.example(n), examples) for n in range(len(examples)))


def check_has_prompts(examples: Examples) -> None:
    if examples.args.train_on_prompt:
        raise InputError("train_on_prompt leaves no prompt for metrics to answer. Keep one.")
    if not has_prompts(examples):
        raise InputError(
            "Generating answers needs prompts with replies, not plain text. Remove metrics and "
            "eval_with_do_generation."
        )


def held_out_rows(examples: Examples) -> Iterator[dict[str, Any]]:
    """Says where each row of a split is in the user's data."""
    for part in examples.parts:
        records = records_of(part, examples)
        for entry in part.first_of_each_row():
            yield {
                "id": row_id(records.get(int(entry["row"]))),
                "source": part.where(entry),
                "line": int(entry["line"] or entry["item"]),
            }


def records_of(part: DatasetPart, examples: Examples) -> dict[int, Any]:
    """Reads the part's rows from its source again, since the token cache keeps no text."""
    wanted, records = set(part.block.index["row"].tolist()), dict[int, Any]()
    if part.source and wanted:
        for row in part.source.rows(examples.args.encoding):
            if row.number in wanted:
                records[row.number] = record_of(row.content)  # type: ignore[arg-type]
            if len(records) == len(wanted):
                break
    return records


def _split_at_last_reply(example: Example, examples: Examples) -> tuple[Tokens, Tokens] | None:
    """The tokens before the last run of supervised ones, and that run. Plain text gives None."""
    start, end = (np.flatnonzero(np.diff(example.supervised, append=False)) + 1)[-2:]
    if start <= 1 and {"text", text_windows.SHAPE} & examples.account.shapes.keys():
        return None
    return example.tokens[:start].tolist(), example.tokens[start:end].tolist()


def _last_exchange(conversation: Conversation) -> tuple[str | None, dict[str, Any] | None]:
    """The prompt as text, and the last reply."""
    replies = [n for n, message in enumerate(conversation.messages) if is_supervised(message)]
    if not replies:
        return None, None
    return prompt_text(conversation.messages[: replies[-1]]), conversation.messages[replies[-1]]


def prompt_text(messages: list[dict[str, Any]]) -> str:
    if len(messages) == 1:
        return messages[0]["content"]
    return "\n".join(f"{message['role']}: {message['content']}" for message in messages)


def _reference(tokenizer: Any, tokens: Tokens, message: dict[str, Any] | None) -> str:
    """The data's own text. A tool call has none, so it is taken as the template writes it."""
    if message and not message.get("tool_calls"):
        return without_reasoning(message["content"])
    tokens = tokens[:-1] if tokens[-1] in stop_tokens(tokenizer) else tokens
    text = decode(tokenizer, tokens, special=True)
    return without_reasoning(text.removeprefix(answer_prefix(tokenizer)))
