"""Shifts and scales an input without changing the layer's function.

The change goes into the weight that makes the input, where there is one, and is otherwise an
explicit step in front of each rounded reader.
"""

import torch
from torch import Tensor, nn

from quantization.architectures import source_rows
from quantization.input_sites import InputSite, weight_matrix
from quantization.input_transform import InputTransform
from quantization.plan import LayerPlan


class InputFolding:
    def __init__(self, site: InputSite, plan: LayerPlan, vector_dtype: torch.dtype) -> None:
        self.site, self.source, self.vector_dtype = site, site.source, vector_dtype
        self.offset = plan.norm_offset
        self.readers = [*site.targets.values(), *site.float_readers]
        if self.source is not None:
            self.outputs = len(weight_matrix(self.source))
            rows = source_rows(
                site.mapping.link, site.width, self.outputs, plan.config.get_text_config()
            )
            self.rows = rows.to(self.source.weight.device)

    def tie(self, values: Tensor) -> Tensor:
        """Channels that come from one output of the source get the largest of their values."""
        return values if self.source is None else self._by_row(values, "amax", 0)[self.rows]

    def shift(self, centre: Tensor) -> None:
        """The readers get `x - centre`, and their biases make up for it."""
        if folds := self.site.folds_shift():
            bias = self.source.bias
            shifted = self._stored(bias - self._by_row(centre, "mean", 0))
            centre = (bias - shifted)[self.rows]
            bias.copy_(shifted)
        for reader in self.readers if folds else self.site.targets.values():
            if not folds:
                InputTransform.of(reader).shift = centre
            lost = weight_matrix(reader) @ centre + (0 if reader.bias is None else reader.bias)
            reader.bias = nn.Parameter(lost, requires_grad=False)

    def scale(self, scales: Tensor) -> None:
        """The readers get `x / scales`, and their weights make up for it."""
        if self.source is None:
            for target in self.site.targets.values():
                InputTransform.of(target).multiplier = 1 / scales
                weight_matrix(target).mul_(scales)
            return
        by_row = self._by_row(scales, "amax", 1)
        if self.source.weight.ndim == 1:
            by_row = self._scale_norm(by_row)
        else:
            weight_matrix(self.source).div_(by_row[:, None])
        if getattr(self.source, "bias", None) is not None:
            self.source.bias.div_(by_row)
        for reader in self.readers:
            weight_matrix(reader).mul_(scales := by_row[self.rows])
            if (step := getattr(reader, "input_step", None)) and step.shift is not None:
                step.shift = step.shift / scales

    def _scale_norm(self, scales: Tensor) -> Tensor:
        """Returns the nearest scales that leave a weight which the file holds exactly."""
        before = self.source.weight + self.offset
        weight = self._stored(before / scales - self.offset)
        exact = before / (weight + self.offset)
        is_usable = exact.isfinite() & (exact > 0)
        self.source.weight.copy_(weight.where(is_usable, self.source.weight))
        return exact.where(is_usable, 1.0)

    def _stored(self, vector: Tensor) -> Tensor:
        return vector.to(self.vector_dtype).float()

    def _by_row(self, values: Tensor, reduce: str, others: float) -> Tensor:
        start = values.new_full((self.outputs,), others)
        return start.scatter_reduce(0, self.rows, values, reduce, include_self=False)
