"""Chooses a device's kernels. Triton's must first agree with the portable ones, on that device."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from llm.errors import first_line
from llm.modeling.ops.portable import TORCH_OPS, Activation, TorchOps
from quantization.architectures import head_size

# Of a result's norm: a few roundings of the dtype.
_TOLERANCE = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 2e-2}
# So many that no tile is filled evenly.
_TOKENS = 5


class ModelSizes(NamedTuple):
    """What Triton compiles into a kernel. The check runs the same code as the model will."""

    query_heads: int
    key_heads: int
    head_size: int
    mlp_width: int
    vocabulary: int
    activation: Activation

    @classmethod
    def of(cls, config: Any) -> Self:
        heads = config.num_attention_heads
        activation = getattr(config, "hidden_activation", None) or getattr(config, "hidden_act", "")
        return cls(
            heads,
            getattr(config, "num_key_value_heads", None) or heads,
            head_size(config) // 2 * 2,
            getattr(config, "intermediate_size", None) or config.hidden_size,
            config.vocab_size,
            "gelu_tanh" if "gelu" in str(activation) else "silu",
        )


@functools.cache
def choose_ops(
    device: torch.device, dtype: torch.dtype, sizes: ModelSizes
) -> tuple[TorchOps, str | None]:
    """The kernels, and on CUDA the reason why they are not Triton's."""
    if device.type != "cuda":
        return TORCH_OPS, None
    if torch.cuda.get_device_capability(device) < (8, 0):
        return TORCH_OPS, "Triton needs an Ampere card or a later one"
    try:
        from llm.modeling.ops.cuda import TritonOps

        kernels = TritonOps()
        wrong = wrong_operation(kernels, device, dtype, sizes)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a missing package, C compiler or header, or Triton's own errors
        return TORCH_OPS, f"Triton fails here with {type(error).__name__}: {first_line(error):.120}"
    if wrong:
        return TORCH_OPS, f"the {wrong} that Triton computes here differs from torch's"
    return kernels, None


@torch.no_grad()
def wrong_operation(
    kernels: TorchOps, device: torch.device, dtype: torch.dtype, sizes: ModelSizes
) -> str | None:
    """The first operation whose result in `dtype` is not the portable one's in fp32, if any."""
    with torch.autocast(device.type, enabled=False):
        found = _results(kernels, sizes, device, dtype, dtype)
        exact = _results(TORCH_OPS, sizes, device, dtype, torch.float32)
        for (name, ours), (_, theirs) in zip(found, exact, strict=True):
            for a, b in zip(ours, theirs, strict=True):
                if not (a.float() - b).norm() <= _TOLERANCE[dtype] * b.norm():
                    return name
    return None


def _results(
    kernels: TorchOps,
    sizes: ModelSizes,
    device: torch.device,
    rounded_to: torch.dtype,
    dtype: torch.dtype,
) -> Iterator[tuple[str, tuple[Tensor, ...]]]:
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(_TOKENS, *shape, generator=generator).to(rounded_to).to(device, dtype)

    query, key = (draw(heads, sizes.head_size).transpose(0, 1)[None] for heads in sizes[:2])
    cos, sin = (draw(sizes.head_size // 2).repeat(1, 1, 2) for _ in range(2))
    yield "rotation", kernels.rotate(query, key, cos, sin, 1)
    yield "rotation's gradient", kernels.rotate(query, key, cos, sin, -1)
    gate, up, grad = (draw(sizes.mlp_width) for _ in range(3))
    yield "gate", (kernels.gate(sizes.activation, gate, up),)
    yield "gate's gradient", kernels.gate_backward(sizes.activation, gate, up, grad)
    yield "weight gradient", (kernels.weight_gradient(draw(24), draw(8), torch.float32),)
    targets = torch.linspace(0, sizes.vocabulary - 1, _TOKENS).long().to(device)
    yield "loss", kernels.cross_entropy(4 * draw(sizes.vocabulary), targets, 2.0)
