"""The `custom` task of `sculler eval`: the user's own rows, scored by the chosen metrics."""

import dataclasses
import os
from typing import Any

from llm.arguments import TaskArgument
from llm.arguments.commands.generate import PromptArgument
from llm.arguments.metrics import CUSTOM_TASK
from llm.data.chat.prompts import Prompt, PromptBuilder
from llm.data.formats.rows import RowError
from llm.data.schemas.conversation import Conversation
from llm.data.schemas.saved_columns import load_saved_columns
from llm.data.sources.source import Source
from llm.errors import InputError
from llm.evaluation.benchmarks.discovery import path_for
from llm.evaluation.inference_runner import InferenceRunner
from llm.evaluation.metrics.scorer import Scorer
from llm.evaluation.task_rows import TaskRow, other_references_of, prompt_text, reference_of
from llm.evaluation.task_scores import TaskResult, default_max_new_tokens, score_rows
from llm.inference.json_schema import schema_grammar
from llm.inference.labels import LabelChooser
from llm.inference.prompt_file import PromptFile

_NO_ANSWER = "it has no answer to compare with. Add one, or name its column in columns"


class CustomTask:
    """Reads the rows as `generate` does, so with the columns that the model was tuned on."""

    def __init__(self, args: TaskArgument, tokenizer: Any, source: Source | None = None) -> None:
        """`source` is for rows in memory."""
        self.args, self.tokenizer, self.sampling = args, tokenizer, args.sampling
        self.scorer = Scorer(args.metrics or (), args.labels, args.json_schema)
        if args.json_schema is not None:
            schema_grammar(args.json_schema)  # refuses a schema before the model loads
        path = None if source else path_for(CUSTOM_TASK, args)
        if not (source or path):
            raise InputError("metrics scores your own rows. Name their file in data_path.")
        reading = PromptArgument(
            dataset_name_or_path=str(path) if path else None,
            columns=args.columns,
            encoding=args.encoding,
            max_samples=args.limit,
            skip_bad_rows=args.skip_bad_rows,
        )
        tuned = load_saved_columns(tokenizer, tokenizer.name_or_path or os.devnull)
        self.file = PromptFile(reading, tuned, source)
        self.file.entries = list(self.file.entries)  # some are marked as bad below
        builder = PromptBuilder(tokenizer)
        # By each valid entry's place in the file: its prompt as text, its reference and its length.
        self._texts: dict[int, tuple[str, str, int]] = {}
        self._others: dict[int, tuple[str, ...]] = {}
        for number, entry in enumerate(self.file.entries):
            if not isinstance(row := entry.state, Conversation):
                continue
            try:
                if len(row.messages) < 2 or row.messages[-1]["role"] != "assistant":
                    raise RowError(_NO_ANSWER)
                self._texts[number] = prompt_text(row.messages[:-1]), *reference_of(row, builder)
                self._others[number] = other_references_of(row)
            except RowError as error:
                entry.state = error
        self.file.raise_for_bad_rows()
        places = [entry.place for entry in self.file.entries]
        self.scorer.check_references(
            [(places[n], texts[1], *self._others[n]) for n, texts in self._texts.items()]
        )
        self.rows: list[TaskRow] = []

    def prepare(self, positions: int) -> None:
        """Builds the prompts for a model that takes so many tokens."""
        if self.rows:
            return
        positions = min(self.args.max_length or positions, positions)
        reserved = LabelChooser(self.args.labels, self.tokenizer).longest if self.args.labels else 1
        limit, cuts = max(positions - reserved, 1), self.args.long_rows == "truncate"
        shortened = min(positions - min(self.args.max_new_tokens, positions // 2), limit)
        self.file.prompts(PromptBuilder(self.tokenizer, limit, shortened, cuts))
        self.rows = [
            TaskRow(
                entry.state,
                *self._texts[number],
                entry.place,
                entry.line,
                entry.record,
                self._others[number],
            )
            for number, entry in enumerate(self.file.entries)
            if isinstance(entry.state, Prompt)
        ]

    def run(self, inference: InferenceRunner) -> TaskResult:
        self.prepare(inference.engine.positions)
        limit = self.sampling.max_new_tokens or default_max_new_tokens(self.rows)
        limits = [limit] * len(self.rows)
        if max_length := self.args.max_length:
            limits = [min(limit, max_length - len(row.prompt.tokens)) for row in self.rows]
        result = score_rows(inference, self.rows, limits, self.sampling, self.scorer)
        result.summary["counts"]["bad_rows"] = len(self.file.entries) - len(self.rows)
        return dataclasses.replace(
            result, summary={"source": self.file.source.label, **result.summary}
        )
