"""Gradient checkpointing, also called recompute: it trades time for activation memory.

A checkpointed part of the model saves only its input, and runs again in the backward pass.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from llm.arguments import ModelArgument
from llm.errors import InputError
from llm.families import spec_of
from llm.modeling.structure import attention_of, decoder_layers

Forward = Callable[..., Any]

# Config keys under which a layer reads tensors besides the previous layer's output.
_LAYERS_SHARE_TENSORS = ("num_kv_shared_layers", "hidden_size_per_layer_input")


def _runs(model: Any, args: ModelArgument, borders: Sequence[int]) -> list[list[nn.Module]]:
    """Groups the checkpointed layers into runs, each of which saves only its first input.

    `borders` are the layers at which pipeline chunks start. No run crosses one.
    """
    layers = decoder_layers(model, "recompute")
    exempt = set(args.no_recompute_layers or ())
    size = args.recompute_num_layers if args.recompute_granularity == "full" else 1
    if max(exempt, default=0) >= len(layers):
        raise InputError(
            f"no_recompute_layers = {args.no_recompute_layers}: the model's layers are 0 to "
            f"{len(layers) - 1}."
        )
    if size > len(layers):
        raise InputError(f"recompute_num_layers = {size}: the model has {len(layers)} layers.")
    if args.recompute_method == "block" and args.recompute_granularity == "full":
        # As in Megatron, each chunk of a pipeline has its own block.
        block = {start + offset for start in (0, *borders) for offset in range(size)}
        exempt, size = exempt | (set(range(len(layers))) - block), 1
    if size > 1 and (spec_of(model.config) is None or vars(model.config).get("layerdrop")):
        raise InputError(
            f"recompute_num_layers = {size}: this {model.config.model_type} model may do work "
            "between its layers, so each needs its own input. Remove the key."
        )
    runs: list[list[nn.Module]] = [[]]
    for index, layer in enumerate(layers):
        if index in exempt or index in borders or len(runs[-1]) == size:
            runs.append([])
        if index not in exempt:
            runs[-1].append(layer)
    return [run for run in runs if run]


class GradientCheckpointing:
    """Builds `forwards`, the checkpointed forward functions, around any `fused` ones.

    `has_core` says that the model runs our attention function, `keeps_scores` that this saves the
    attention weights, and `has_prefix` that a learned prefix needs gradients from every layer.
    """

    def __init__(
        self,
        model: Any,
        args: ModelArgument,
        fused: Mapping[nn.Module, Forward],
        *,
        has_core: bool,
        keeps_scores: bool,
        has_prefix: bool,
        has_balancing_loss: bool,
        borders: Sequence[int],
    ) -> None:
        self.runs = _runs(model, args, borders)
        self.granularity, self.reentrant = args.recompute_granularity, args.recompute_use_reentrant
        self.has_prefix = has_prefix
        self._layers_return_tuples = getattr(spec_of(model.config), "layers_return_tuples", False)
        self.fallbacks: list[str] = []
        attentions = [found for run in self.runs for layer in run if (found := attention_of(layer))]
        if self.granularity != "full" and self.runs and not attentions:
            self._fall_back("full", "no attention module was found in this model")
        if self.granularity == "core_attn" and not has_core:
            self._fall_back("full_attn", "padded batches run the model's own attention code")
        if self.granularity == "core_attn" and not keeps_scores:
            self.fallbacks.append(
                "core_attn saves little here, since fused attention keeps no scores anyway. "
                "recompute_granularity: full_attn or full saves more."
            )
        if self.reentrant and has_balancing_loss and self.granularity == "full":
            self.reentrant = False
            self.fallbacks.append(
                "recompute_use_reentrant is off, as it would cut the balancing loss's gradient."
            )

        text = model.config.get_text_config()
        if self.reentrant and any(getattr(text, key, None) for key in _LAYERS_SHARE_TENSORS):
            self.reentrant = False
            self.fallbacks.append(
                "recompute_use_reentrant is off, as it would cut the gradient of the tensors that "
                "this model's layers share."
            )

        # The calls of a run's earlier layers, until its last layer makes them.
        self.noted: list[Forward] = []
        self.forwards: dict[nn.Module, Forward] = {}
        if self.granularity == "core_attn":
            self.forwards = {
                m: functools.partial(fused.get(m, m.forward), recompute=self.call)
                for m in attentions
            }
            return
        for run in self.runs if self.granularity == "full" else [[m] for m in attentions]:
            self.forwards |= self._as_one(run, [fused.get(m, m.forward) for m in run])

    def describe(self) -> dict[str, Any]:
        return {
            "granularity": self.granularity,
            "layers": sum(map(len, self.runs)),
            "kept_inputs": len(self.runs),
            "reentrant": self.reentrant,
        }

    def modules_in_full_layers(self) -> set[nn.Module]:
        layers = (layer for run in self.runs for layer in run if self.granularity == "full")
        return {module for layer in layers for module in layer.modules()}

    def call(self, function: Forward, *inputs: Any, learns: bool = False) -> Any:
        """Calls `function` under a checkpoint. `learns` says that it uses trained weights."""
        needs = learns or any(isinstance(x, Tensor) and x.requires_grad for x in inputs)
        if not (needs and torch.is_grad_enabled()):
            return function(*inputs)
        # A reentrant checkpoint computes no gradients at all unless one of its inputs needs one.
        dummy = torch.empty(0, requires_grad=True)
        return checkpoint(
            lambda _, *xs: function(*xs), dummy, *inputs, use_reentrant=self.reentrant
        )

    def _fall_back(self, granularity: str, reason: str) -> None:
        self.fallbacks.append(
            f"recompute_granularity is {granularity}, not {self.granularity}: {reason}."
        )
        self.granularity = granularity

    def _as_one(
        self, run: Sequence[nn.Module], forwards: list[Forward]
    ) -> dict[nn.Module, Forward]:
        """Makes a run of layers one checkpoint, although the model calls them one by one.

        Each layer but the last only records its arguments. The last one then runs them all.
        """
        noted = self.noted

        def note(index: int, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
            noted[index:] = [lambda x: forwards[index](x, *args, **kwargs)]
            return (hidden, None) if self._layers_return_tuples else hidden

        def finish(*args: Any, **kwargs: Any) -> Any:
            earlier, count, keys = noted.copy(), len(args), list(kwargs)
            noted.clear()

            def whole(first: Any, *rest: Any) -> Any:
                for layer in earlier:
                    first = output[0] if isinstance(output := layer(first), tuple) else output
                values = (first, *rest)
                return forwards[-1](*values[:count], **dict(zip(keys, values[count:], strict=True)))

            weights = (weight for module in run for weight in module.parameters())
            learns = self.has_prefix or any(weight.requires_grad for weight in weights)
            # Only positional tensors count as a checkpoint's inputs.
            return self.call(whole, *args, *kwargs.values(), learns=learns)

        notes = {module: functools.partial(note, index) for index, module in enumerate(run[:-1])}
        return {**notes, run[-1]: finish}
