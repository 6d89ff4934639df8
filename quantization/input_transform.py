"""What may happen to a linear layer's input: a shift, a multiplier, and rounding."""

import torch
from torch import Tensor, nn

from quantization.float_grid import FloatGrid, Nvfp4Grid
from quantization.grid import Grid


class InputTransform(nn.Module):
    """`(x - shift) * multiplier`, rounded by one `scale` or, if dynamic, by one for each token.

    It is rounded to int8, unless `grid`, which is the weight's, is one of small floats.
    It is a hook, so PEFT and the fused operations see an ordinary layer that is hooked.
    """

    FIELDS = ("shift", "multiplier", "scale")
    shift: Tensor | None
    multiplier: Tensor | None
    scale: Tensor | None

    def __init__(
        self, dynamic: bool = False, grid: Grid | None = None, **tensors: Tensor | None
    ) -> None:
        super().__init__()
        self.dynamic, self.grid = dynamic, grid
        for name in self.FIELDS:
            self.register_buffer(name, tensors.get(name), persistent=False)

    @classmethod
    def of(cls, layer: nn.Module) -> "InputTransform":
        """The layer's transform. A layer without one gets one that does nothing."""
        if not hasattr(layer, "input_step"):
            cls().attach(layer)
        return layer.input_step  # type: ignore[return-value]

    def attach(self, layer: nn.Module) -> None:
        layer.input_step = self
        layer.register_forward_pre_hook(_transform_input)

    def transformed(self, x: Tensor) -> Tensor:
        """The shift and the multiplier, without the rounding."""
        x = x if self.shift is None else x - self.shift
        return x if self.multiplier is None else x * self.multiplier

    def forward(self, x: Tensor) -> Tensor:
        y = self.transformed(x)
        if self.dynamic or self.scale is not None:
            y = round_activations(y, self.scale, self.grid)
        return y.to(x.dtype)


def _transform_input(layer: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return InputTransform.of(layer)(args[0]), *args[1:]


def round_activations(x: Tensor, scale: Tensor | None, grid: Grid | None = None) -> Tensor:
    """Rounds as compressed-tensors does. The gradient passes where `x` is not clipped."""
    x = x.float()
    if isinstance(grid, FloatGrid):
        return straight_through(x, grid.round_inputs(x.detach(), scale))
    if scale is None:
        scale = (x.detach().abs().amax(-1, keepdim=True) / 127.5).clamp_(min=2.0**-100)
        bounded = x
    else:
        scale = scale.float()
        bounded = x.clamp(-128 * scale, 127 * scale) if x.requires_grad else x
    rounded = (x.detach() / scale).round_().clamp_(-128, 127).mul_(scale)
    return straight_through(bounded, rounded)


def straight_through(exact: Tensor, rounded: Tensor) -> Tensor:
    """The values of `rounded`, with the gradient of `exact`."""
    return rounded + (exact - exact.detach()) if exact.requires_grad else rounded


def static_scale(peak: Tensor, dtype: torch.dtype, grid: Grid | None = None) -> Tensor:
    if isinstance(grid, Nvfp4Grid):
        return grid.global_scale_for(peak)
    return (peak / 127).clamp(min=2.0**-24).to(dtype).reshape(1)
