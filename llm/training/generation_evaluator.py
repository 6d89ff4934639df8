"""What a run scores besides its loss: the text that it generates, and benchmarks."""

from typing import TYPE_CHECKING, Any

from llm.arguments import GenerateArgument
from llm.data import Examples
from llm.errors import InputError
from llm.evaluation.benchmarks.suite import BenchmarkSuite
from llm.evaluation.inference_runner import EvaluationInterruptedError, InferenceRunner
from llm.evaluation.replies import ReplyEvaluation
from llm.evaluation.report import Report
from llm.evaluation.task_rows import has_prompts
from llm.evaluation.task_scores import TaskResult
from llm.inference.engine import Engine, context_length
from llm.modeling.fingerprint import fingerprint

if TYPE_CHECKING:
    from llm.training.trainer import SFTTrainer


class GenerationEvaluator:
    """Its methods raise EvaluationInterruptedError on every rank if a signal reaches any rank."""

    def __init__(self, trainer: "SFTTrainer", sampling: GenerateArgument) -> None:
        self.trainer, self.sampling = trainer, trainer.settings.evaluation_sampling(sampling)
        # Where the model samples its replies, their limit is the default of max_new_tokens.
        is_default = self.sampling.max_new_tokens != sampling.max_new_tokens
        self._limit_key = "max_completion_length" if is_default else "max_new_tokens"
        tasks = trainer.settings.tasks
        self.benchmarks = BenchmarkSuite(tasks, self._tokenizer("eval_tasks")) if tasks else None
        if self.benchmarks:
            self.benchmarks.check_fit(context_length(trainer.model))
        self._report: Report | None = None
        self._scored_weights = ""
        # The scores so far. Only running a user's function shows which ones it gives.
        self.score_names: set[str] = set()
        # By the examples' fingerprint: each evaluation, and its last result with its weights.
        self._evaluations: dict[str, ReplyEvaluation] = {}
        self._results: dict[str, tuple[str, TaskResult]] = {}
        if "dev" in trainer.splits and self.generates_for(trainer.eval_dataset):
            self._evaluation(trainer.eval_dataset)

    def generates_for(self, examples: Any) -> bool:
        """Whether the arguments ask for scores of generated replies on this split."""
        return bool(self.trainer.settings.metrics or examples.args.eval_with_do_generation)

    @property
    def report(self) -> Report | None:
        """The last benchmark report, unless the weights have changed since."""
        return self._report if self._report and self._weights() == self._scored_weights else None

    def score_replies(self, examples: Examples) -> TaskResult:
        """Generates and scores the replies, unless that was already done with these weights."""
        if (result := self.current_result(examples)) is None:
            inference = self._inference_runner("Generating replies")
            result = self._evaluation(examples).run(inference, self.trainer.note, self._limit_key)
            self._results[examples.fingerprint()] = self._weights(), result
            self.score_names.update(result.summary["scores"])
        return result

    def current_result(self, examples: Examples) -> TaskResult | None:
        """The last result for these examples, unless the weights have changed since."""
        weights, result = self._results.get(examples.fingerprint(), ("", None))
        return result if result and weights == self._weights() else None

    def task_results(self) -> dict[str, TaskResult]:
        """By split, the results of `metrics` for the weights as they are now."""
        results = {}
        for name in ("dev", "test"):
            examples = self.trainer.splits.get(name)
            if self.trainer.settings.metrics and isinstance(examples, Examples):
                results[name] = self.current_result(examples)
        return {name: result for name, result in results.items() if result}

    def predictions(self, examples: Any) -> list[str] | None:
        """The model's answer to each row, or None if this run cannot generate any."""
        trainer = self.trainer
        if trainer.processing_class is None or trainer.settings.parallel_dims.splits_model:
            return None
        if not (isinstance(examples, Examples) and has_prompts(examples)):
            return None
        return [each["prediction"] for each in self.score_replies(examples).predictions]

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

    def _evaluation(self, examples: Examples) -> ReplyEvaluation:
        if (key := examples.fingerprint()) not in self._evaluations:
            tokenizer, metrics = (
                self._tokenizer("Generating replies"),
                self.trainer.settings.metrics,
            )
            self._evaluations[key] = ReplyEvaluation(examples, tokenizer, self.sampling, metrics)
        return self._evaluations[key]

    def _weights(self) -> str:
        """Identifies the model as it runs now. The base model is scored without a new prefix."""
        return f"{fingerprint(self.trainer.model.parameters())} {self.trainer.runner.prefix}"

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
