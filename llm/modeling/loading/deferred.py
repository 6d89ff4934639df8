"""Deferred loading: a model starts on the `meta` device, and gets its weights layer by layer."""

import itertools
import math
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from llm.arguments import ModelArgument
from llm.errors import InputError
from llm.modeling import structure
from llm.modeling.loading import pretrained
from llm.modeling.loading.base_weights import BaseWeights
from llm.modeling.loading.weight_reader import check_complete, take_tensor

# Given decoder layers' numbers, yields their full weights and all weights outside the layers, by
# the base model's names.
WeightSource = Callable[[Collection[int]], Iterator[tuple[str, Tensor]]]


def from_files(
    args: ModelArgument, config: Any, dtype: torch.dtype, base: BaseWeights
) -> WeightSource:
    def weight_source(layers: Collection[int]) -> Iterator[tuple[str, Tensor]]:
        donor, reader = pretrained.build_empty(args, config, dtype), pretrained.open_weights(args)
        skips = len(layers) < config.get_text_config().num_hidden_layers
        numbers = {key: re.search(r"\.(\d+)\.$", key) for key in reader.layers}
        wanted = [key for key, n in numbers.items() if not (skips and n) or int(n[1]) in layers]
        with pretrained.explaining_load_errors("model_name_or_path", pretrained.model_name(args)):
            if skips:
                base.observe_files(reader.stored_tensors())
            for name in itertools.chain.from_iterable(reader.fill(donor, wanted)):
                weight = take_tensor(donor, name)
                if args.has_adapter:
                    base.observe(name, weight)
                yield name, weight

    return weight_source


def at_random(
    args: ModelArgument, config: Any, dtype: torch.dtype, device: torch.device
) -> WeightSource:
    """Each layer has its own seed, so a model starts the same in every parallel layout."""
    seed = torch.initial_seed()

    @torch.no_grad()
    def weight_source(layers: Collection[int]) -> Iterator[tuple[str, Tensor]]:
        donor = pretrained.build_empty(args, config, dtype)
        stack = _layers_of(donor)
        inside = {module for layer in stack for module in layer.modules()}
        skipped = {layer for number, layer in enumerate(stack) if number not in layers}
        if getattr(config, "tie_word_embeddings", False):
            skipped.add(donor.get_output_embeddings())
        for number, (path, unit) in enumerate(donor.named_modules()):
            is_layer = unit in stack
            if unit in skipped or (unit in inside and not is_layer):
                continue
            if not (weights := dict(unit.named_parameters(path, recurse=is_layer))):
                continue
            for weight in weights.values():
                replace_weight(weight, torch.full_like(weight, math.nan, device=device))
            with torch.random.fork_rng(
                [] if device.type == "cpu" else [device], device_type=device.type
            ):
                torch.manual_seed(hash((seed, number)) % 2**32)
                unit.apply(donor._init_weights) if is_layer else donor._init_weights(unit)
            if unset := [name for name, weight in weights.items() if weight.isnan().any()]:
                raise InputError(
                    f"transformers cannot initialize {unset[0]}. Set continue_training."
                )
            yield from ((name, take_tensor(donor, name)) for name in weights)

    return weight_source


def incoming_weights(
    model: Any, held: dict[str, Tensor], layers: Collection[int], wanted: Collection[Tensor]
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yields each wanted weight's name, its `meta` parameter, and its value.

    The value comes from `held` if it is there, and otherwise from the model's weight source.
    """
    waiting = {weight: name for name, weight in model.named_parameters() if weight in wanted}
    core = structure.unwrap_peft(model)
    places = itertools.chain(core.named_parameters(remove_duplicate=False), core.named_buffers())
    by_base_name = {re.sub(r"(\.token_adapter)?\.base_layer", "", n): t for n, t in places}
    for weight, name in list(waiting.items()):
        if name in held:
            yield waiting.pop(weight), weight, held.pop(name)
    for name, value in model.sculler_origin.weight_source(layers) if waiting else ():
        if (place := by_base_name.get(name)) is None:  # a new reward model drops the output head
            continue
        if not isinstance(place, nn.Parameter):
            place.copy_(value)
        elif place in waiting:
            yield waiting.pop(place), place, value
    check_complete(model.name_or_path, list(waiting.values()))


def load_all(model: Any, device: torch.device) -> None:
    layers = range(len(_layers_of(structure.unwrap_peft(model))))
    for _, weight, value in incoming_weights(model, {}, layers, set(model.parameters())):
        replace_weight(weight, value.to(device, weight.dtype))
    move_buffers(model, device)


def move_buffers(model: Any, device: torch.device) -> None:
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            module._buffers[name] = buffer.to(device)


def replace_weight(weight: Tensor, value: Tensor) -> None:
    """Gives a weight another value, on any device. It stays the same object, so ties hold."""
    torch.utils.swap_tensors(weight, nn.Parameter(value, weight.requires_grad))


def move_to_meta(model: Any) -> dict[str, Tensor]:
    """Puts every weight on `meta`, and returns the values of those that had one."""
    held = {name: weight.data for name, weight in model.named_parameters() if not weight.is_meta}
    for weight in model.parameters():
        replace_weight(weight, torch.empty_like(weight, device="meta"))
    return held


@contextmanager
def placeholder_weights(model: Any) -> Iterator[None]:
    """Makes `meta` weights look like CPU weights, using no memory, so PEFT initializes adapters."""
    absent = [weight for weight in model.parameters() if weight.is_meta]
    for weight in absent:
        replace_weight(weight, torch.full((), math.nan, dtype=weight.dtype).expand(weight.shape))
    yield
    for weight in absent:
        replace_weight(weight, torch.empty(weight.shape, dtype=weight.dtype, device="meta"))


def _layers_of(model: Any) -> list[nn.Module]:
    with suppress(InputError):
        return list(structure.decoder_layers(model, ""))
    return []
