"""What a run scores besides its loss: the text that it generates, and benchmarks."""

from typing import TYPE_CHECKING, Any

from llm.arguments import GenerateArgument
from llm.data import Examples
from llm.errors import InputError
from llm.evaluation.benchmarks.suite import BenchmarkSuite
from llm.evaluation.inference_runner import EvaluationInterruptedError, InferenceRunner
from llm.evaluation.replies import prompts_and_references, score_replies
from llm.evaluation.report import Report
from llm.inference.engine import Engine, context_length
from llm.modeling.fingerprint import fingerprint

if TYPE_CHECKING:
    from llm.training.trainer import SFTTrainer


class GenerationEvaluator:
    """Its methods raise EvaluationInterruptedError on every rank if a signal reaches any rank."""

    def __init__(self, trainer: "SFTTrainer", sampling: GenerateArgument) -> None:
        self.trainer, self.sampling = trainer, sampling
        tasks = trainer.settings.tasks
        self.benchmarks = BenchmarkSuite(tasks, self._tokenizer("eval_tasks")) if tasks else None
        if self.benchmarks:
            self.benchmarks.check_fit(context_length(trainer.model))
        self._report: Report | None = None
        self._scored_weights = ""
        if self.generates and "dev" in trainer.splits:
            self._tokenizer("eval_with_do_generation")
            prompts_and_references(trainer.eval_dataset)

    @property
    def generates(self) -> bool:
        return any(split.args.eval_with_do_generation for split in self.trainer.splits.values())

    @property
    def report(self) -> Report | None:
        """The last benchmark report, unless the weights have changed since."""
        return self._report if self._report and self._weights() == self._scored_weights else None

    def score_texts(self, examples: Examples) -> tuple[dict[str, float], str]:
        inference = self._inference_runner("eval_with_do_generation")
        return score_replies(inference, examples, self.sampling, self.trainer.note)

    def score_tasks(self) -> Report:
        """Runs the benchmarks of `eval_tasks`, unless they have already run on these weights."""
        if self.benchmarks is None:
            raise InputError("There is no benchmark to score. Set eval_tasks.")
        if (report := self.report) is None:
            report = self.benchmarks.run(self._inference_runner("eval_tasks"))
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

    def _inference_runner(self, purpose: str) -> InferenceRunner:
        trainer = self.trainer

        def stop_on_signal() -> None:
            if trainer.stop.signal:
                raise EvaluationInterruptedError

        engine = Engine(trainer.runner, trainer.settings.per_device_eval_batch_size)
        engine.heartbeat = stop_on_signal
        quiet = trainer.settings.disable_tqdm
        return InferenceRunner(engine, self._tokenizer(purpose), trainer.ranks, quiet=quiet)
