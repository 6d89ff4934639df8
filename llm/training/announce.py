"""Tells the user, before the first step, where a run differs from what they asked for."""

import logging
from collections.abc import Iterator
from typing import Any

from peft import PeftModel

from llm.arguments.base import warn_unused
from llm.data.stream import Stream
from llm.modeling.devices import device_counts
from llm.modeling.families import Family, family_of

logger = logging.getLogger(__name__)


def announce(trainer: Any) -> None:
    unused = dict(_unused(trainer))
    warn_unused(unused.items())
    for fallback in _fallbacks(trainer):
        trainer.note(fallback)
    for switch, reason in trainer.runner.unfused.items():
        if getattr(trainer.origin.args, switch, False) and switch not in unused:
            trainer.note(f"{switch} cannot be had: {reason}.")
    device = trainer.args.device
    if (count := device_counts().get(device.type, 1)) > 1 and trainer.ranks.size == 1:
        logger.warning(
            f"This run uses {device} alone. To use all {count} devices, launch it with "
            f"`torchrun --nproc_per_node {count} -m llm.run_finetune CONFIG`."
        )


def _unused(trainer: Any) -> Iterator[tuple[str, str]]:
    if trainer.train_dataset is None:
        yield from ((name, "nothing is trained") for name in trainer.settings.training_fields())
    yield from trainer.settings.unused()
    if isinstance(trainer.model, PeftModel) and trainer.settings.differs("save_dtype"):
        yield "save_dtype", "an adapter is saved as it is"
    if model_args := trainer.origin.args:
        yield from model_args.unused()
        read = (family_of(trainer.model.config) or Family()).dropouts
        for name in ("hidden_dropout_prob", "attention_probs_dropout_prob"):
            if model_args.is_set(name) and name not in read:
                yield name, "only GPT-2 and OPT read it"


def _fallbacks(trainer: Any) -> Iterator[str]:
    runner = trainer.runner
    yield from runner.fallbacks
    if trainer.train_dataset is None:
        return
    strategies = (trainer.settings.save_strategy, trainer.settings.evaluation_strategy)
    if isinstance(trainer.train_dataset, Stream) and "epoch" in strategies:
        yield "Under lazy the run is one epoch, so an `epoch` strategy acts only at its end."
    if runner.flat and runner.noisy:
        yield "Dropout is on, so each example computes its own copy of a common prefix."
    experts = [
        p for name, p in trainer.model.named_parameters() if "experts" in name and p.ndim > 2
    ]
    adapts_experts = any("experts" in name for name in _trained_names(trainer.model))
    if experts and not adapts_experts:
        yield "LoRA reaches linear layers only, so this model's experts stay frozen."


def _trained_names(model: Any) -> list[str]:
    return [name for name, weight in model.named_parameters() if weight.requires_grad]
