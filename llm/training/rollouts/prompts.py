"""A split's prompts, each with the row that it came from."""

from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from llm.data import Examples
from llm.data.examples import Example
from llm.data.preference.prompts import PromptRow
from llm.evaluation.task_rows import records_of


def prompt_tokens(example: Example) -> NDArray[np.int32]:
    """The tokens before the example's last reply."""
    starts = np.flatnonzero(example.supervised[1:] & ~example.supervised[:-1])
    return example.tokens[: starts[-1] + 1]


def with_reply(prompt: NDArray[np.int32], reply: list[int]) -> tuple[NDArray[Any], NDArray[Any]]:
    """An example's `tokens` and `supervised`, for this prompt and this reply."""
    tokens = np.concatenate([prompt, np.array(reply, np.int32)])
    return tokens, np.arange(len(tokens)) >= len(prompt)


@dataclass(frozen=True)
class Prompt:
    tokens: NDArray[np.int32]
    # The row as it is in the data, what was read from it, and its file and line.
    record: dict[str, Any]
    row: PromptRow
    source: str
    # Whether no chat template was applied to it.
    is_plain_text: bool

    @property
    def given(self) -> str | list[dict[str, Any]]:
        """The prompt for a reward function: messages if the row has messages, and else text."""
        if not (self.row.from_messages or len(self.row.prompt) > 1):
            return self.row.prompt[0]["content"]
        return [{k: v for k, v in each.items() if k != "weight"} for each in self.row.prompt]


class Prompts:
    """The prompts of a split that was loaded for GRPO, by the numbers of its examples."""

    def __init__(self, examples: Examples) -> None:
        self.examples = examples
        self._rows: list[tuple[Any, Any, dict[str, Any]]] = []
        for part in examples.parts:
            records = records_of(part, examples)
            for entry in part.block.index:
                record = records[int(entry["row"])]
                record = record if isinstance(record, dict) else {"messages": record}
                self._rows.append((part, entry, record))
        # A row that lacks one of these gives a reward function None for it.
        self.columns = list(dict.fromkeys(key for *_, record in self._rows for key in record))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, number: int) -> Prompt:
        part, entry, record = self._rows[number]
        row = cast(PromptRow, part.source.schema.read(record))
        is_text = self.examples.args.plain_text_prompts and not row.from_messages
        tokens = prompt_tokens(self.examples.example(number))
        return Prompt(tokens, record, row, part.where(entry), row.is_plain_text or is_text)
