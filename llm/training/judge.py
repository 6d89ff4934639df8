"""What a run scores besides its loss: the text that it generates, and benchmarks."""

import json
from typing import Any

import numpy as np

from llm.arguments import GenerateArgument
from llm.checkpoint.weights import fingerprint
from llm.data import Examples
from llm.data.encoder import Tokens
from llm.data.templates import Template
from llm.errors import InputError
from llm.evaluation.answers import AbandonedError, Answers
from llm.evaluation.benchmarks import Benchmarks
from llm.evaluation.report import Report
from llm.evaluation.text_metrics import text_metrics
from llm.inference.decoding import decode
from llm.inference.engine import Engine, positions_for_text

GENERATED = "generated_output.json"


class Judge:
    """Its methods raise AbandonedError on every rank if a signal reaches any."""

    def __init__(self, trainer: Any, sampling: GenerateArgument) -> None:
        self.trainer, self.sampling = trainer, sampling
        tasks = trainer.settings.tasks
        self.benchmarks = Benchmarks(tasks, self._tokenizer("eval_tasks")) if tasks else None
        if self.benchmarks:
            self.benchmarks.check_fit(positions_for_text(trainer.model))
        self._report: Report | None = None
        self._scored_weights = ""
        if self.generates and "dev" in trainer.splits:
            self._tokenizer("eval_with_do_generation")
            exchanges(trainer.splits["dev"])

    @property
    def generates(self) -> bool:
        return any(split.args.eval_with_do_generation for split in self.trainer.splits.values())

    @property
    def report(self) -> Report | None:
        """The benchmarks' last report, if it is of the weights as they are now."""
        return self._report if self._report and self._weights() == self._scored_weights else None

    def score_texts(self, examples: Examples) -> tuple[dict[str, float], str]:
        """ROUGE and BLEU, and the lines of `generated_output.json`."""
        answers, pairs = self._answers("eval_with_do_generation"), exchanges(examples)
        if left := len(examples) - len(pairs):
            self.trainer.note(
                f"{left:,} examples have no prompt, so ROUGE and BLEU leave them out."
            )
        most, positions = self.sampling.max_new_tokens, answers.engine.positions
        rooms = [most or examples.args.max_length - len(prompt) for prompt, _ in pairs]
        asked = [
            (prompt, max(min(room, positions - len(prompt)), 1))
            for (prompt, _), room in zip(pairs, rooms, strict=True)
        ]
        with answers.counting("generating", len(asked)):
            outputs = [text for text, _ in answers.texts(asked, self.sampling)]
        references = [decode(answers.tokenizer, reply) for _, reply in pairs]
        # What a template starts every reply with, such as empty reasoning, would flatter it.
        tokenizer = answers.tokenizer
        frame = Template(tokenizer).reply_frame().before if tokenizer.chat_template else ""
        texts = [
            (output.removeprefix(frame), reference.removeprefix(frame))
            for output, reference in zip(outputs, references, strict=True)
        ]
        lines = (json.dumps({"output": a, "tgt": b}, ensure_ascii=False) + "\n" for a, b in texts)
        return text_metrics(texts), "".join(lines)

    def score_tasks(self) -> Report:
        """The same weights are not scored twice."""
        if self.benchmarks is None:
            raise InputError("There is no benchmark to score. Set eval_tasks.")
        if (report := self.report) is None:
            report = self.benchmarks.run(self._answers("eval_tasks"))
            self._report, self._scored_weights = report, self._weights()
            for fallback in report.fallbacks:
                self.trainer.note(fallback)
        return report

    def _weights(self) -> str:
        return fingerprint(self.trainer.model.parameters())

    def _tokenizer(self, purpose: str) -> Any:
        if self.trainer.processing_class is None:
            raise InputError(f"{purpose} needs the tokenizer. Pass it as processing_class.")
        return self.trainer.processing_class

    def _answers(self, purpose: str) -> Answers:
        trainer = self.trainer

        def heed_signals() -> None:
            if trainer.stop.signal:
                raise AbandonedError

        engine = Engine(trainer.runner, trainer.settings.per_device_eval_batch_size)
        engine.heartbeat = heed_signals
        quiet = trainer.settings.disable_tqdm
        return Answers(engine, self._tokenizer(purpose), trainer.ranks, quiet=quiet)


def exchanges(examples: Examples) -> list[tuple[Tokens, Tokens]]:
    """Each example's last run of supervised tokens, and all before it. Plain text has none."""
    found, has_text = [], "text" in examples.account.shapes
    for example in map(examples.example, range(len(examples))):
        edges = np.flatnonzero(np.diff(example.supervised, append=False)) + 1
        start, end = edges[-2:]
        if start > 1 or not has_text:
            found.append((example.tokens[:start].tolist(), example.tokens[start:end].tolist()))
    if not found:
        raise InputError("eval_with_do_generation needs prompts with replies, not plain text.")
    return found
