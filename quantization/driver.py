"""Quantizes a model one decoder layer at a time, so that only one is in memory as floats."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from quantization.algorithms.smoothing import shift_and_smooth
from quantization.calibration import Calibration
from quantization.errors import require_finite
from quantization.experts import STACKS, Experts, split_weights
from quantization.formats.scheme import QuantizedLayer
from quantization.grid import QuantizedWeight
from quantization.hidden_states import HiddenStates
from quantization.input_sites import quantization_order
from quantization.input_transform import InputTransform
from quantization.layer_quantizer import Findings, LayerQuantizer
from quantization.plan import LayerPlan
from quantization.recipe import Recipe

# Weights by their names in the model. A quantized layer is under the name of its `weight`.
Weights = dict[str, Tensor | QuantizedLayer]
# Reads the float weights of a decoder layer by its number, or with None all other weights.
Read = Callable[[int | None], dict[str, Tensor]]


class LayerwiseDriver:
    """The plan's model has its weights on `meta`. Matrix products are computed in `dtype`."""

    def __init__(
        self, plan: LayerPlan, recipe: Recipe, read: Read, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.plan, self.recipe, self.read = plan, recipe, read
        self.device, self.dtype = device, dtype
        self.model, self.findings = plan.model.eval(), Findings()
        for buffer in self.model.buffers():
            buffer.data = buffer.data.to(device)
        # The weights outside the decoder layers: as saved, and the originals of those that changed.
        self._outer: Weights = {}
        self._original_outer: dict[str, Tensor] = {}
        # The scored rows, through the float model and through the quantized one.
        self._float_scored, self._quantized_scored = self.hidden_states(), self.hidden_states()

    @torch.no_grad()
    def run(
        self, rows: Sequence[Tensor], batch_size: int, scored: Sequence[Tensor] = ()
    ) -> Iterator[Weights]:
        """Yields the weights to save: those outside the decoder layers, and then each layer's.

        `rows` are the calibration examples, and `scored` those for `logits`. Each is [tokens].
        """
        recipe, states = self.recipe, self.hidden_states()
        outer = _finite(self.read(None))
        with self.holding(outer):
            self._float_scored.start(scored)
        self._outer = {key: self._outer_as_saved(key, tensor) for key, tensor in outer.items()}
        self._original_outer = {
            name: original
            for name, original in outer.items()
            if scored and not torch.equal(original, _floats(self._outer[name]))
        }
        del outer
        with self.holding(self._outer):
            self._quantized_scored = (
                self._quantized_scored.start(scored)
                if self._original_outer
                else self._float_scored.fork(len(scored))
            )
            states.start(rows)
        yield self._outer

        how = recipe.gptq
        float_states = (
            states.fork(how.batches * batch_size) if how and how.corrects_earlier_error else None
        )
        for number, layer in enumerate(self.plan.layers):
            prefix = f"{self.plan.stack}.{number}."
            self.load_layer(number)
            self._float_scored.advance(layer)
            data = Calibration(
                layer,
                states,
                batch_size,
                lambda name, at=prefix: self.plan.file_name(at + name),  # type: ignore[misc]
            )
            weights = self._saved(layer, prefix, self._quantize(number, data, float_states))
            self._quantized_scored.advance(layer)
            if layer is not self.plan.layers[-1]:
                states.advance(layer)
            layer.to("meta")
            yield weights

    @torch.no_grad()
    def logits(self) -> Generator[tuple[Tensor, Tensor], None, None]:
        """Each scored row's logits [tokens, vocabulary], of the float model and the quantized one.

        Call it once `run` has finished.
        """
        quantized = self._on_device(self._outer)
        # The scored rows are past the embedding, so the two models can share one.
        embedding = self.model.get_input_embeddings()
        is_tied = bool(self.model.all_tied_weights_keys)
        changed = {
            key: tensor
            for key, tensor in self._original_outer.items()
            if is_tied or self.model.get_submodule(key.rpartition(".")[0]) is not embedding
        }
        rows = range(len(self._float_scored.rows))
        if not changed:
            with self.holding(quantized):
                for row in rows:
                    yield self._float_scored.logits(row), self._quantized_scored.logits(row)
            return
        # The models take turns, since one pass for each would keep every row's logits in memory.
        original = quantized | self._on_device(changed)
        for row in rows:
            with self.holding(original):
                before = self._float_scored.logits(row)
            with self.holding(quantized):
                yield before, self._quantized_scored.logits(row)
            del before

    def _quantize(
        self, number: int, data: Calibration, float_states: HiddenStates | None
    ) -> dict[str, QuantizedWeight]:
        plan, recipe = self.plan, self.recipe.inside(f"{self.plan.stack}.{number}.")
        shifted, smoothed = plan.shifted(number, recipe), plan.smoothed(number, recipe)
        for site in shift_and_smooth(data, shifted, smoothed, recipe, plan):
            self.findings.unreached |= set(map(data.label, site.targets))
        if not recipe.grid:
            return {}
        phases = quantization_order(data.layer, plan.mappings, plan.targets[number])
        return LayerQuantizer(data, recipe, float_states, self.findings).run(phases)

    def _outer_as_saved(self, key: str, tensor: Tensor) -> Tensor | QuantizedLayer:
        if grid := self.recipe.grids.get(key.removesuffix(".weight")):
            return QuantizedLayer(self.recipe.round_uncalibrated(tensor, grid))
        return _in_range(key, self.recipe.stored(key, tensor))

    def _saved(self, layer: nn.Module, prefix: str, rounded: dict[str, QuantizedWeight]) -> Weights:
        """Also rounds the layer's floats as the file does, so that it computes what is saved."""
        weights: Weights = {}
        for key, tensor in layer.state_dict().items():
            name, _, field = key.rpartition(".")
            step = getattr(layer.get_submodule(name), "input_step", InputTransform())
            if name in rounded and field == "weight":
                inputs = {kind: each.to("cpu", copy=True) for kind, each in step.named_buffers()}
                weights[prefix + key] = QuantizedLayer(
                    rounded[name], inputs, self.recipe.grid_of(prefix + name)
                )
                continue
            # A shift's bias has to cancel a large product.
            stored = self.recipe.stored(prefix + key, tensor) if step.shift is None else tensor
            weights[prefix + key] = _in_range(prefix + key, stored).to("cpu", copy=True)
            tensor.copy_(stored)
        return weights

    def load_layer(self, number: int) -> None:
        """Puts a decoder layer's float weights on the device."""
        layer, prefix = self.plan.layers[number], f"{self.plan.stack}.{number}."
        tensors = _finite(self.read(number))
        own = {key.removeprefix(prefix): tensors.pop(key).to(self.device) for key in list(tensors)}
        for name, module in layer.named_modules():
            if isinstance(module, Experts):
                stacked = {
                    key: own.pop(f"{name}.{key}") for key in STACKS if f"{name}.{key}" in own
                }
                own |= {f"{name}.{k}": v for k, v in split_weights(module.fused, stacked).items()}
        layer.load_state_dict(own, assign=True)

    @contextmanager
    def holding(self, outer: Mapping[str, Tensor | QuantizedLayer]) -> Iterator[None]:
        """Loads the weights outside the decoder layers for the block. A tied head may be absent."""
        embedding, head = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        tensors = self._on_device(outer)
        ties = self.model.all_tied_weights_keys.items()
        tensors = {name: tensors[other] for name, other in ties if other in tensors} | tensors
        self.model.load_state_dict(tensors, strict=False, assign=True)
        del tensors
        if head.weight.is_meta:
            head.weight = embedding.weight
        try:
            yield
        finally:
            for module in self.model.modules():
                for name, weight in list(module.named_parameters(recurse=False)):
                    if not weight.is_meta:
                        setattr(module, name, nn.Parameter(weight.to("meta"), requires_grad=False))

    def _on_device(self, weights: Mapping[str, Tensor | QuantizedLayer]) -> dict[str, Tensor]:
        return {name: _floats(weight).to(self.device) for name, weight in weights.items()}

    def hidden_states(self) -> HiddenStates:
        return HiddenStates(self.model, self.plan.layers, self.device, self.dtype)


def _floats(weight: Any) -> Tensor:
    if isinstance(weight, QuantizedLayer):
        return weight.weight.values()
    return weight.float() if weight.is_floating_point() else weight


def _finite(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: require_finite(
            tensor, f"{name} is not finite, so the model is damaged. Copy it again."
        )
        for name, tensor in tensors.items()
    }


def _in_range(name: str, tensor: Tensor) -> Tensor:
    return require_finite(tensor, f"{name} overflows {tensor.dtype}. Set save_dtype to bfloat16.")
