"""The error that this package raises for a problem that the user can fix."""

from torch import Tensor


class QuantizationError(ValueError):
    """A model, a recipe or a file cannot be used as it is. The message names the way out."""


def require_finite(tensor: Tensor, message: str) -> Tensor:
    if not tensor.isfinite().all():
        raise QuantizationError(message)
    return tensor
