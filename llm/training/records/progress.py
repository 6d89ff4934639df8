"""The progress bar, and one line for each log."""

from collections.abc import Collection
from typing import Any

from tqdm.auto import tqdm
from transformers import TrainerCallback

from llm.arguments.metrics import METRIC_SCORES, VALID_SCHEMA, score_names
from llm.arguments.tasks import TASK_SCORES
from llm.arguments.training import TEXT_METRICS
from llm.display import inner_bar_position

_TASK_SCORES = [f"{task}_{name}" for task, names in TASK_SCORES.items() for name in names]
_FORMATS = {
    "loss": "loss {:.4f}",
    "ppl": "ppl {:.4g}",
    "accuracy": "accuracy {:.4f}",
    **{
        name: f"{name} {{:.4f}}"
        for name in (*score_names(METRIC_SCORES), VALID_SCHEMA, *TEXT_METRICS, *_TASK_SCORES)
    },
    "grad_norm": "grad_norm {:.3g}",
    "learning_rate": "lr {:.3g}",
    "tokens_per_second": "{:,.0f} tokens/s",
    "consumed_samples": "{:,} samples",
    "consumed_tokens": "{:,} tokens",
    "tokens_per_second_per_device": "{:,.0f} tokens/s/device",
    "tflops_per_device": "{:.3g} TFLOP/s/device",
    "mfu": "MFU {:.1%}",
    "peak_memory_gib": "peak {:.2f} GiB",
}


class ProgressCallback(TrainerCallback):
    def __init__(
        self, metric_names: Collection[str] = (), task_scores: Collection[str] = ()
    ) -> None:
        """The names of the objective's metrics, and of the task scores. Both may still grow."""
        self.metric_names, self.task_scores = metric_names, task_scores
        self.bar: Any = None
        self.scoring: Any = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.bar = tqdm(
            total=state.max_steps,
            initial=state.global_step,
            unit="step",
            dynamic_ncols=True,
            disable=args.disable_tqdm or not state.is_world_process_zero,
        )

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.bar.update()

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.scoring is None:
            quiet = args.disable_tqdm or not state.is_world_process_zero
            total = len(kwargs["eval_dataloader"])
            self.scoring = tqdm(
                desc="scoring",
                total=total,
                leave=False,
                position=inner_bar_position(),
                disable=quiet,
            )
        self.scoring.update()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if self.scoring is not None:
            self.scoring = self.scoring.close()
        if not state.is_world_process_zero:
            return
        # Scores have a prefix, such as `eval_`, and a training step's figures have none.
        losses = (key.removesuffix("loss") for key in logs if key.endswith("loss"))
        prefix = min(losses, key=len, default="")
        prefix = prefix or next((key[:5] for key in logs if key[:5] in ("eval_", "test_")), "")
        values = {key.removeprefix(prefix): value for key, value in logs.items()}
        own = {
            name: value
            for name, value in values.items()
            if name in (*self.metric_names, *self.task_scores) and name not in _FORMATS
        }
        shown = [form.format(values[key]) for key, form in _FORMATS.items() if key in values]
        shown[1:1] = [f"{name} {value:.4g}" for name, value in own.items()]
        # Any other loss is that of one data set among several.
        names = [
            key.removesuffix("_loss") for key in values if key.endswith("_loss") and key not in own
        ]
        shown += [f"{name}: loss {values[f'{name}_loss']:.4f}" for name in names]
        label = prefix.rstrip("_") or f"step {state.global_step}/{state.max_steps}"
        tqdm.write(f"{label}: {'  '.join(shown) or logs}")

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.bar.close()
