"""Quantizes a model a decoder layer at a time, so that only one is ever in memory as floats."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from quantization.algorithms.smoothing import shift_and_smooth
from quantization.calibration import Calibration
from quantization.errors import QuantizationError
from quantization.experts import DOWN, GATE, UP, Experts
from quantization.formats.scheme import QuantizedLayer
from quantization.grid import QuantizedWeight
from quantization.hidden_states import HiddenStates
from quantization.input_groups import quantization_order
from quantization.input_transform import InputTransform
from quantization.layer_quantizer import Findings, LayerQuantizer
from quantization.plan import LayerPlan
from quantization.recipe import Recipe

# By the model's names for them. A rounded layer goes by its weight's.
Weights = dict[str, Tensor | QuantizedLayer]
# A decoder layer's float weights by its number, or with None all the others.
Read = Callable[[int | None], dict[str, Tensor]]


class LayerwiseDriver:
    """The plan's model has its weights on `meta`. `dtype` is what its products are computed in."""

    def __init__(
        self, plan: LayerPlan, recipe: Recipe, read: Read, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.plan, self.recipe, self.read = plan, recipe, read
        self.device, self.dtype = device, dtype
        self.model, self.findings = plan.model.eval(), Findings()
        for buffer in self.model.buffers():
            buffer.data = buffer.data.to(device)
        # What lies outside the layers: as it is saved, and as it was where that differs.
        self._ends: Weights = {}
        self._exact_ends: dict[str, Tensor] = {}
        # The scored rows, through the float model and through the quantized one.
        self._before, self._after = self._stream(), self._stream()

    @torch.no_grad()
    def run(
        self, rows: Sequence[Tensor], batch_size: int, scored: Sequence[Tensor] = ()
    ) -> Iterator[Weights]:
        """Yields what to save: all that lies outside the decoder layers, and then each of those."""
        recipe, stream = self.recipe, self._stream()
        ends = _finite(self.read(None))
        with self._holding(ends):
            self._before.start(scored)
        self._ends = {name: self._stored_end(name, tensor) for name, tensor in ends.items()}
        for name in ends if scored else ():
            if not torch.equal(ends[name], _floats(self._ends[name])):
                self._exact_ends[name] = ends[name]
        del ends
        with self._holding(self._ends):
            self._after = (
                self._after.start(scored) if self._exact_ends else self._before.fork(len(scored))
            )
            stream.start(rows)
        yield self._ends

        how = recipe.gptq
        exact = (
            stream.fork(how.batches * batch_size) if how and how.corrects_earlier_error else None
        )
        for number, layer in enumerate(self.plan.layers):
            prefix = f"{self.plan.stack}.{number}."
            self._load(layer, prefix, _finite(self.read(number)))
            self._before.advance(layer)
            data = Calibration(
                layer,
                stream,
                batch_size,
                lambda name, at=prefix: self.plan.file_name(at + name),  # type: ignore[misc]
            )
            weights = self._saved(layer, prefix, self._quantize(number, data, exact))
            self._after.advance(layer)
            if layer is not self.plan.layers[-1]:
                stream.advance(layer)
            layer.to("meta")
            yield weights

    @torch.no_grad()
    def logits(self, quantized: bool) -> Generator[Tensor, None, None]:
        """Each scored row's, once `run` is over."""
        with self._holding(self._ends if quantized else self._ends | self._exact_ends):
            yield from (self._after if quantized else self._before).logits()

    def _quantize(
        self, number: int, data: Calibration, exact: HiddenStates | None
    ) -> dict[str, QuantizedWeight]:
        plan, recipe = self.plan, self.recipe
        shifted, smoothed = plan.shifted(number, recipe), plan.smoothed(number, recipe)
        for site in shift_and_smooth(data, shifted, smoothed, recipe, plan):
            self.findings.unreached |= set(map(data.label, site.targets))
        if not recipe.grid:
            return {}
        stages = quantization_order(data.layer, plan.mappings, plan.targets[number])
        return LayerQuantizer(data, recipe, recipe.grid, exact, self.findings).run(stages)

    def _saved(self, layer: nn.Module, prefix: str, rounded: dict[str, QuantizedWeight]) -> Weights:
        """Also rounds the layer's floats as the file does, so that it computes what is saved."""
        weights: Weights = {}
        for key, tensor in layer.state_dict().items():
            name, _, field = key.rpartition(".")
            step = getattr(layer.get_submodule(name), "input_step", InputTransform())
            if name in rounded and field == "weight":
                inputs = {kind: each.to("cpu", copy=True) for kind, each in step.named_buffers()}
                weights[prefix + key] = QuantizedLayer(rounded[name], inputs)
                continue
            # A shift's bias has to cancel a large product.
            stored = self.recipe.stored(prefix + key, tensor) if step.shift is None else tensor
            weights[prefix + key] = _in_range(prefix + key, stored).to("cpu", copy=True)
            tensor.copy_(stored)
        return weights

    def _stored_end(self, name: str, tensor: Tensor) -> Tensor | QuantizedLayer:
        if self.recipe.embedding_grid and tensor.ndim == 2:
            return QuantizedLayer(self.recipe.embedding_grid.round(tensor))
        return _in_range(name, self.recipe.stored(name, tensor))

    def _load(self, layer: nn.Module, prefix: str, tensors: dict[str, Tensor]) -> None:
        own = {key.removeprefix(prefix): tensors.pop(key).to(self.device) for key in list(tensors)}
        for name, module in layer.named_modules():
            if isinstance(module, Experts):
                gates, ups = own.pop(f"{name}.gate_up_proj").chunk(2, 1)
                for kind, stack in {
                    GATE: gates,
                    UP: ups,
                    DOWN: own.pop(f"{name}.down_proj"),
                }.items():
                    own |= {f"{name}.{e}.{kind}.weight": each for e, each in enumerate(stack)}
        layer.load_state_dict(own, assign=True)

    @contextmanager
    def _holding(self, ends: Mapping[str, Tensor | QuantizedLayer]) -> Iterator[None]:
        """Puts what lies outside the layers on the device. A tied head comes without a weight."""
        embedding, head = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        tensors = {name: _floats(end).to(self.device) for name, end in ends.items()}
        self.model.load_state_dict(tensors, strict=False, assign=True)
        del tensors
        if head.weight.is_meta:
            head.weight = embedding.weight
        try:
            yield
        finally:
            for module in self.model.modules():
                for name, weight in list(module.named_parameters(recurse=False)):
                    setattr(module, name, nn.Parameter(weight.to("meta"), requires_grad=False))

    def _stream(self) -> HiddenStates:
        return HiddenStates(self.model, self.plan.layers, self.device, self.dtype)


def _floats(weight: Any) -> Tensor:
    if isinstance(weight, QuantizedLayer):
        return weight.weight.values()
    return weight.float() if weight.is_floating_point() else weight


def _finite(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise QuantizationError(
                f"{name} is not finite, so the model is damaged. Copy it again."
            )
    return tensors


def _in_range(name: str, tensor: Tensor) -> Tensor:
    if not tensor.isfinite().all():
        raise QuantizationError(f"{name} overflows {tensor.dtype}. Set save_dtype to bfloat16.")
    return tensor
