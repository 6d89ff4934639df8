"""The generate command's output file, and the journal from which a stopped run resumes."""

import dataclasses
import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from llm.arguments import GenerateArgument, InferenceArgument
from llm.arguments.commands.generate import PromptArgument
from llm.arguments.paths import resolve_path
from llm.data.chat.prompts import Prompt
from llm.inference.decoding import Reply
from llm.inference.loading import model_identity
from llm.inference.predictor import Predictor
from llm.outputs import FileOutput
from llm.outputs.journal import Journal
from llm.stored import digest

logger = logging.getLogger(__name__)


class RepliesFile(FileOutput):
    key, overwrite_key = "output_file", "overwrite_output_file"

    def __init__(
        self, model: InferenceArgument, args: PromptArgument, sampling: GenerateArgument
    ) -> None:
        super().__init__(
            "generate", model, args, sampling, path=resolve_path(args.output_file or "")
        )

    def is_ours(self, file: Path) -> bool:
        """An empty file, such as `mktemp` makes, counts as ours: it has nothing to lose."""
        with file.open("rb") as stream:
            if stream.read(len(start := b'{"input": ')) != start:
                return not file.stat().st_size
            line = start + stream.readline()
        try:
            keys = json.loads(line).keys()
        except (ValueError, RecursionError):
            return False
        return keys >= {"output", "finish_reason", "output_tokens"} or keys >= {"output", "error"}

    def open_journal(self, predictor: Predictor, prompts: Sequence[Prompt]) -> None:
        """Refuses to discard another job's replies. Rows added at the end keep the job the same."""
        identity = model_identity(predictor.engine) | {"sampling": predictor.args.to_dict()}
        self._journal = Journal(self, identity)
        self._keys = [_key(number, prompt) for number, prompt in enumerate(prompts)]
        if self._journal.answers.keys() - set(self._keys):
            self._journal.start_anew("on other prompts")

    def answer(
        self, predictor: Predictor, prompts: Sequence[Prompt], advance: Callable[[int], object]
    ) -> list[Reply]:
        """Generates the replies that the journal lacks, and adds each one to it."""
        journal, keys = self._journal, self._keys
        known = {n: Reply(**journal.answers[k]) for n, k in enumerate(keys) if k in journal.answers}
        if known:
            logger.info(f"Resuming, with the {len(known):,} replies so far.")
            advance(len(known))

        def keep(number: int, reply: Reply) -> None:
            journal.add(keys[number], dataclasses.asdict(reply))
            advance(1)

        try:
            return predictor.complete(prompts, keep, known=known)
        except KeyboardInterrupt:
            logger.info("The replies so far are kept. Run the same command to resume.")
            raise

    def write(self, lines: Sequence[str]) -> None:
        with (
            self.writing(remove=[self._journal.name]) as staged,
            (staged / self.path.name).open("w", encoding="utf-8") as file,
        ):
            file.writelines(lines)


def _key(number: int, prompt: Prompt) -> str:
    """The journal's key for a prompt. It includes the row's number, which seeds its sampling."""
    return digest(str((number, list(prompt.tokens), prompt.continues_text, prompt.truncated)))
