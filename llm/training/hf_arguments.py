"""Translates our arguments into those of `transformers.Trainer`.

Only what its optimizer, scheduler and callbacks read is passed on. Precision, gradient
checkpointing and the data are handled by Sculler, and so are keys that mean something else there.
"""

import math
import sys
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
import transformers
from accelerate import PartialState
from accelerate.state import AcceleratorState

from llm.arguments import TrainingArguments
from llm.arguments.optimizers import MATRIX_OPTIMIZERS
from llm.arguments.parsing.credentials import split_token_flags
from llm.arguments.paths import resolve_path
from llm.errors import InputError, first_line

_SAME = (
    *("seed", "data_seed", "num_train_epochs", "max_steps", "gradient_accumulation_steps"),
    *("per_device_train_batch_size", "per_device_eval_batch_size", "max_grad_norm"),
    *("learning_rate", "lr_scheduler_type", "weight_decay"),
    *("adam_beta1", "adam_beta2", "adam_epsilon"),
    *("eval_steps", "save_strategy", "save_steps", "save_total_limit"),
    *("logging_strategy", "logging_steps", "logging_first_step", "disable_tqdm"),
    *("do_train", "do_eval", "do_predict"),
)


@dataclass
class HFArguments(transformers.TrainingArguments):
    chosen_device: str = "cpu"
    warmup_share: float = 0.0
    splits_model: bool = False
    # All of our own arguments, for TensorBoard and W&B to show.
    resolved: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def _setup_devices(self) -> torch.device:
        """Uses only the chosen device. transformers would spread batches over all of them."""
        device = torch.device(self.chosen_device)
        if device.type not in ("cpu", "mps"):
            getattr(torch, device.type).set_device(device)
        AcceleratorState._reset_state(reset_partial_state=True)
        self.distributed_state = PartialState(cpu=device.type == "cpu")
        self._n_gpu = int(device.type != "cpu")
        return device

    @property
    def place_model_on_device(self) -> bool | None:
        return False if self.splits_model else None

    def get_warmup_steps(self, num_training_steps: int) -> int:
        return int(self.warmup_steps) or math.ceil(num_training_steps * self.warmup_share)

    def to_dict(self) -> dict[str, Any]:
        return dict(self.resolved)


def to_hf_arguments(
    args: TrainingArguments, device: torch.device, resolved: dict[str, Any]
) -> HFArguments:
    output, evaluates = resolve_path(args.output_dir or ""), args.evaluates_in_training
    if "wandb" in args.reporters:  # it records the command line, also that of a user's script
        sys.argv[:], _ = split_token_flags(sys.argv)
    fused = "adamw_torch_fused" if device.type in ("cuda", "cpu") else "adamw_torch"
    hf_args = HFArguments(
        **{name: getattr(args, name) for name in _SAME},
        output_dir=str(output),
        run_name=args.run_name or output.absolute().name,
        optim="adamw_torch" if args.optim in MATRIX_OPTIMIZERS else args.optim or fused,
        warmup_steps=args.warmup_steps,
        warmup_share=args.warmup_ratio,
        lr_scheduler_kwargs=args.lr_scheduler_kwargs or {},
        eval_strategy=args.evaluation_strategy if evaluates else "no",
        metric_for_best_model=args.best_metric,
        greater_is_better=args.wants_greater,
        report_to=args.reporters,
        use_cpu=device.type == "cpu",
        chosen_device=str(device),
        splits_model=args.parallel_dims.splits_model,
        resolved=resolved,
    )
    # Set last, since transformers would require saves to line up with evaluations. Sculler saves
    # whenever a score is the best so far.
    hf_args.load_best_model_at_end = args.load_best_model_at_end and evaluates
    return hf_args


def check_unchanged(hf_args: HFArguments, built: dict[str, Any]) -> None:
    """`trainer.args` is only a translation, so a change to it would apply only in part."""
    if changed := [
        name for name, value in vars(hf_args).items() if built.get(name, value) != value
    ]:
        raise InputError(
            f"trainer.args.{changed[0]} was changed. Set it in TrainingArguments, before the "
            "trainer is built."
        )


def check_schedule(args: TrainingArguments) -> None:
    """Builds the schedule once on a toy optimizer, since only transformers knows its settings."""
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=args.learning_rate or 1.0)
    settings = args.lr_scheduler_kwargs or {}
    try:
        if settings and args.lr_scheduler_type in ("linear", "constant", "constant_with_warmup"):
            raise TypeError("it has no settings")
        transformers.get_scheduler(args.lr_scheduler_type, optimizer, 0, 10**9, dict(settings))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"lr_scheduler_kwargs = {settings} does not suit the {args.lr_scheduler_type} "
            f"schedule: {first_line(error)}."
        ) from None
