"""LISA and BAdam: which few decoder layers each step trains."""

import random
from typing import Any

from torch import Tensor

from llm.arguments import ModelArgument
from llm.errors import InputError
from llm.modeling.structure import decoder_layers


def check_schedule(model: Any, args: ModelArgument) -> None:
    total = len(_layers(model, args))
    if args.lisa_activated_layers > total:
        raise InputError(f"lisa_activated_layers: must be at most the model's {total} layers.")
    if args.use_badam and (args.badam_start_block or 0) >= total:
        raise InputError(f"badam_start_block: must be below {total}, since layers count from 0.")


def trained_by_layer(model: Any, args: ModelArgument) -> list[list[Tensor]]:
    return [[w for w in layer.parameters() if w.requires_grad] for layer in _layers(model, args)]


def idle_weights(model: Any, args: ModelArgument) -> set[Tensor]:
    """The weights that have no gradient and no optimizer state, while the largest layers train."""
    layers = sorted(trained_by_layer(model, args), key=lambda ws: -sum(w.numel() for w in ws))
    return {weight for weights in layers[args.lisa_activated_layers or 1 :] for weight in weights}


def active_layers(args: ModelArgument, total: int, step: int, seed: int) -> list[int]:
    """It follows from the step, counted from 0, so every rank and a resumed run choose alike."""
    interval = args.badam_switch_interval if args.use_badam else args.lisa_step_interval
    turn, mode = step // interval, args.badam_switch_mode
    if not args.use_badam:
        return random.Random(f"{seed} {turn}").sample(range(total), args.lisa_activated_layers)
    if mode == "random":  # each layer has one turn in each round
        return [random.Random(f"{seed} {turn // total}").sample(range(total), total)[turn % total]]
    usual = total - 1 if mode == "descending" else 0
    start = usual if args.badam_start_block is None else args.badam_start_block
    return [(start + turn * {"ascending": 1, "descending": -1, "fixed": 0}[mode]) % total]


def _layers(model: Any, args: ModelArgument) -> Any:
    return decoder_layers(model, "use_badam" if args.use_badam else "lisa_activated_layers")
