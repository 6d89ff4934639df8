"""Runs each request with its own adapter. Plain LoRA adapters and the base share a forward pass."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import Tensor
from torch.nn import functional as F

from llm.errors import InputError
from llm.inference.requests import BASE_MODEL, AdapterNames
from llm.modeling.devices import send
from llm.modeling.fusions.kernel import Forwards
from llm.modeling.loading.saved_adapter import PLAIN_STARTS
from llm.modeling.runner import Runner


class Adapters:
    """A model's PEFT adapters. Prefix tuning has no layers of its own, and so is not among them."""

    def __init__(self, runner: Runner) -> None:
        model, kinds = runner.model, (BaseTunerLayer, AuxiliaryTrainingWrapper)
        self._layers: list[Any] = [each for each in model.modules() if isinstance(each, kinds)]
        tuners = (layer for layer in self._layers if isinstance(layer, BaseTunerLayer))
        self._first: Any = next(tuners, None)
        configs = getattr(model, "peft_config", {})
        # From the name that a request uses to PEFT's own.
        self.names: dict[str, str] = getattr(model, "sculler_adapter_names", None) or {
            name: name for name in configs if self._first
        }
        self._changes_base = getattr(model, "saves_embeddings", False) or any(
            map(changes_base_weights, configs.values())
        )
        # Otherwise each adapter gets a pass of its own, through PEFT's code.
        self.share_a_pass = runner.flat and are_plain_lora(self._layers, runner.core)
        # In a pass, the tokens of each adapter that is in it. None stands for all tokens.
        self._tokens: dict[str, Tensor | None] = {}
        # For each layer and adapter: A, and B transposed and scaled, in the compute dtype.
        self._factors: dict[tuple[Any, str], tuple[Tensor, Tensor]] = {}

    @property
    def are_merged(self) -> bool:
        return bool(self._first and self._first.merged)

    @property
    def can_run_base(self) -> bool:
        return not (self._changes_base or self.are_merged)

    def active(self) -> AdapterNames:
        is_on = self._first and not self._first.disable_adapters
        return tuple(self._first.active_adapters) if is_on else ()

    def resolve(self, name: str | None) -> AdapterNames:
        """The adapters to turn on for a value of `SamplingParams.adapter`."""
        if name is None:
            return self.active()
        if name == BASE_MODEL and self.can_run_base:
            return ()
        if name == BASE_MODEL:
            raise InputError("This adapter cannot be turned off. Load its base model separately.")
        if name not in self.names or self.are_merged:
            known = ", ".join(self.names) or "none"
            raise InputError(f"There is no adapter named {name!r:.60}. The model has {known}.")
        return (self.names[name],)

    def forwards(self) -> Forwards:
        """The LoRA layers' forward functions, for a pass inside `for_tokens`."""
        layers = self._layers if self.share_a_pass and not self.are_merged else ()
        return {
            layer: functools.partial(_with_updates, layer, self._tokens, self._factors)
            for layer in layers
        }

    def reset(self) -> None:
        self._factors.clear()

    @contextmanager
    def for_tokens(
        self, adapters: Sequence[AdapterNames], lengths: Sequence[int], device: torch.device
    ) -> Iterator[None]:
        """Gives each run of a pass's tokens its adapters. They differ only if `share_a_pass`."""
        self._tokens.clear()
        for name in sorted({name for names in adapters for name in names}):
            uses = [name in names for names in adapters]
            self._tokens[name] = None
            if not all(uses):
                indices = np.flatnonzero(np.repeat(uses, lengths))
                self._tokens[name] = send(torch.from_numpy(indices), device)
        with self.only(self.active() if self.share_a_pass else adapters[0]):
            yield

    @contextmanager
    def only(self, names: AdapterNames) -> Iterator[None]:
        """PEFT's own switches would also change which weights need gradients."""
        layers = () if names == self.active() else self._layers
        before = [(layer._active_adapter, layer._disable_adapters) for layer in layers]
        for layer, (active, _) in zip(layers, before, strict=True):
            vars(layer).update(_active_adapter=list(names) or active, _disable_adapters=not names)
        try:
            yield
        finally:
            for layer, (active, is_off) in zip(layers, before, strict=True):
                vars(layer).update(_active_adapter=active, _disable_adapters=is_off)


def changes_base_weights(config: Any) -> bool:
    """Whether the model is not its base again when the adapter of this PEFT config is off."""
    start = getattr(config, "init_lora_weights", True)
    return bool(
        config.is_prompt_learning
        or getattr(config, "bias", "none") != "none"
        or getattr(config, "layer_replication", None)
        or start not in PLAIN_STARTS
    )


def are_plain_lora(layers: Sequence[Any], model: Any) -> bool:
    return all(
        type(layer) is lora.Linear
        and layer is not model.get_output_embeddings()
        and not (layer.lora_variant or any(layer.lora_bias.values()))
        and not ("forward" in vars(layer) or getattr(layer, "is_simulated", False))
        for layer in layers
    ) and not hasattr(model, "hf_device_map")


def _with_updates(
    layer: Any,
    tokens: dict[str, Tensor | None],
    factors: dict[tuple[Any, str], tuple[Tensor, Tensor]],
    x: Tensor,
) -> Tensor:
    output = layer.base_layer(x)
    rows, outputs = x.reshape(-1, x.shape[-1]), output.view(-1, output.shape[-1])
    for name, own in tokens.items():
        if (layer, name) not in factors:
            if name not in layer.lora_A:
                continue
            up = layer.lora_B[name].weight.T * layer.scaling[name]
            factors[layer, name] = layer.lora_A[name].weight.to(output.dtype), up.to(output.dtype)
        down, up = factors[layer, name]
        if own is None:
            outputs.addmm_(F.linear(rows, down), up)
        else:
            outputs.index_add_(0, own, F.linear(rows.index_select(0, own), down) @ up)
    return output
