"""The generate command's output file, and the journal from which a stopped run resumes."""

import dataclasses
import json
import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from llm.arguments import GenerateArgument, InferenceArgument
from llm.arguments.commands.generate import PromptArgument
from llm.arguments.generate import DETAIL_FIELDS
from llm.arguments.paths import resolve_path
from llm.data.chat.prompts import Prompt
from llm.inference.loading import model_identity
from llm.inference.predictor import Predictor
from llm.inference.reply_rows import as_table
from llm.inference.requests import Reply
from llm.outputs import FileOutput
from llm.outputs.journal import Journal
from llm.outputs.row_files import Row, column_names, is_table, write_rows
from llm.outputs.spool import Spool
from llm.stored import digest

logger = logging.getLogger(__name__)

# Journals of version 0.1 lack these fields, and must still resume.
_LATER_FIELDS = ("labels", "json_schema", *DETAIL_FIELDS)


class RepliesFile(FileOutput):
    key, overwrite_key = "output_file", "overwrite_output_file"

    def __init__(
        self, model: InferenceArgument, args: PromptArgument, sampling: GenerateArgument
    ) -> None:
        path = resolve_path(args.output_file or "")
        super().__init__("generate", model, args, sampling, path=path)

    def is_ours(self, file: Path) -> bool:
        """An empty file, such as `mktemp` makes, counts as ours: it has nothing to lose."""
        if not file.stat().st_size:
            return True
        keys = set(column_names(file) if is_table(file) else _first_row_keys(file))
        # A table's header has every row's keys, so `error` alone does not make one ours.
        starts_with_bad_row = not is_table(file) and keys >= {"output", "error"}
        return starts_with_bad_row or keys >= {"output", "finish_reason", "output_tokens"}

    def open_journal(self, predictor: Predictor, prompts: Iterable[Prompt]) -> None:
        """Refuses to discard another job's replies. Rows added at the end keep the job the same."""
        sampling = {
            name: value
            for name, value in predictor.args.to_dict().items()
            if name not in _LATER_FIELDS or predictor.args.is_non_default(name)
        }
        identity = model_identity(predictor.engine) | {"sampling": sampling}
        self._journal = journal = Journal(self, identity, spools=True)
        keys = (_key(*each) for each in predictor.numbered(prompts if journal.answers else ()))
        if sum(key in journal.answers for key in keys) < len(journal.answers):
            journal.start_anew("on other prompts")

    def answer(
        self, predictor: Predictor, prompts: Spool[Prompt], advance: Callable[[int], object]
    ) -> Iterator[Reply]:
        """Yields the replies in order. Those that the journal lacks are generated and added."""
        journal = self._journal
        if journal.answers:
            logger.info(f"Resuming, with the {len(journal.answers):,} replies so far.")
            advance(len(journal.answers))

        def known(number: int, prompt: Prompt) -> Reply | None:
            answer = journal.answers.get(_key(number, prompt))
            return answer and Reply(**answer)

        def keep(number: int, prompt: Prompt, reply: Reply) -> None:
            journal.add(_key(number, prompt), dataclasses.asdict(reply))
            advance(1)

        try:
            yield from predictor.replies(prompts, keep, known=known)
        except KeyboardInterrupt:
            logger.info("The replies so far are kept. Run the same command to resume.")
            raise

    def write(self, rows: Iterable[Row]) -> None:
        with self.writing(remove=[self._journal.name]) as staged:
            write_rows(staged / self.path.name, as_table(rows) if is_table(self.path) else rows)


def _first_row_keys(file: Path) -> list[str]:
    """Of JSON Lines, or of a JSON list with a row on each line."""
    with file.open("rb") as stream:
        stream.seek(2 if stream.read(2) == b"[\n" else 0)
        if stream.read(len(start := b'{"input": ')) != start:
            return []
        line = start + stream.readline()
    try:
        return list(json.loads(line.rstrip(b",\r\n")))
    except (ValueError, RecursionError):
        return []


def _key(number: int, prompt: Prompt) -> str:
    """The journal's key for a prompt. It includes the row's number, which seeds its sampling."""
    return digest(str((number, list(prompt.tokens), prompt.continues_text, prompt.truncated)))
