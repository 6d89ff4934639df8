"""Tells the user, before the first step, where a run differs from what they asked for."""

import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING

from peft import PeftModel

from llm.arguments.base import warn_unused
from llm.arguments.methods import unused_in_run
from llm.data.stream import Stream, first_examples
from llm.families import ModelSpec, spec_of
from llm.modeling.devices import device_counts
from llm.modeling.structure import expert_weights
from llm.modeling.tuners.lora import why_not_experts
from quantization.experts import Experts

if TYPE_CHECKING:
    from llm.training.trainer import SFTTrainer

logger = logging.getLogger(__name__)


def warn_at_startup(trainer: "SFTTrainer") -> None:
    unused = dict(_unused(trainer))
    warn_unused(unused.items())
    for fallback in _fallbacks(trainer):
        trainer.note(fallback)
    for switch, reason in trainer.runner.unfused.items():
        if getattr(trainer.origin.args, switch, False) and switch not in unused:
            trainer.note(f"{switch} is not available: {reason}.")
    device = trainer.args.device
    if (count := device_counts().get(device.type, 1)) > 1 and trainer.ranks.size == 1:
        logger.warning(
            f"This run uses {device} alone. To use all {count} devices, add "
            f"`--nproc_per_node {count}`."
        )


def _unused(trainer: "SFTTrainer") -> Iterator[tuple[str, str]]:
    args, trains = trainer.settings, trainer.train_dataset is not None
    if args.galore_optim_per_parameter and (reason := trainer.updater.why_gradients_are_kept):
        yield "galore_optim_per_parameter", reason
    if not trains:
        yield from ((name, "nothing is trained") for name in args.training_fields())
    yield from args.unused()
    evaluator = trainer.generation_evaluator
    generates = args.do_predict or any(map(evaluator.generates_for, trainer.splits.values()))
    yield from args.unused_sampling(trainer.post_training.sampling, generates)
    if isinstance(trainer.model, PeftModel) and args.is_non_default("save_dtype"):
        yield "save_dtype", "an adapter is saved as it is"
    if trainer.optimizer and args.use_galore:
        yield "use_galore", "the optimizer is your own"
    if model_args := trainer.origin.args:
        yield from model_args.unused()
        yield from unused_in_run(model_args, args, trains)
        if trainer.optimizer and model_args.is_non_default("lora_plus_scale"):
            yield "lora_plus_scale", "the optimizer is your own"
        if args.turns_dropout_off:
            rates = ("lora_dropout", "hidden_dropout_prob", "attention_probs_dropout_prob")
            yield from (
                (name, "disable_dropout is on") for name in rates if model_args.is_non_default(name)
            )
        if model_args.rope_scaling and not trainer.origin.changes.config:
            yield "rope_scaling", f"{model_args.model_max_length} positions need none"
        if model_args.dequantize and not trainer.origin.scheme:
            yield "dequantize", "the model is not quantized"
        has_router = hasattr(trainer.model.config.get_text_config(), "router_aux_loss_coef")
        if model_args.router_aux_loss_coef and not has_router:
            yield "router_aux_loss_coef", "the model has no load balancing loss"
        read = (spec_of(trainer.model.config) or ModelSpec()).dropouts
        for name in ("hidden_dropout_prob", "attention_probs_dropout_prob"):
            if model_args.is_set(name) and name not in read:
                yield name, "only GPT-2 and OPT read it"


def _fallbacks(trainer: "SFTTrainer") -> Iterator[str]:
    runner, origin, args = trainer.runner, trainer.origin, trainer.settings
    yield from runner.fallbacks
    yield from origin.fallbacks()
    yield from trainer.token_fix.notes
    if trainer.train_dataset is None:
        if trainer.criterion.objective.uses_reference and not args.samples_replies:
            yield "Nothing is trained, so the model is its own reference, and every reward is 0."
        return
    if (
        args.stage_spec.rows == "ratings"
        and len({*first_examples(trainer.train_dataset).column("rating")}) == 1
    ):
        yield "All training replies have the same rating. KTO works best with good and bad ones."
    strategies = (args.save_strategy, args.evaluation_strategy)
    if isinstance(trainer.train_dataset, Stream) and "epoch" in strategies:
        yield "Under lazy the run is one epoch, so an `epoch` strategy acts only at its end."
    if runner.flat and runner.sharing_blocked_by:
        cause = runner.sharing_blocked_by
        yield f"{cause} is on, so each example computes a common prefix for itself."
    if (args.optim or "").startswith("paged") and runner.device.type == "cpu":
        yield f"A CPU has nowhere to page to, so {args.optim} is not paged."
    if origin.args and origin.args.lora:
        obstacle = not origin.args.lora_path and why_not_experts(origin.args)
        if obstacle and expert_weights(runner.core):
            yield f"PEFT cannot adapt MoE experts under {obstacle}, so they stay frozen."
        if any(isinstance(module, Experts) for module in runner.core.modules()):
            yield "PEFT cannot adapt quantized MoE experts, so they stay frozen."
