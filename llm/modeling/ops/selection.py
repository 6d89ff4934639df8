"""Chooses Triton's operations or torch's. Triton's must first match torch's on the device."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from llm.errors import first_line
from llm.modeling.devices import is_out_of_memory
from llm.modeling.ops.portable import TORCH_OPS, Activation, TorchOps
from quantization.architectures import head_size, largest_size

# Relative to a result's norm. It allows a few roundings in each dtype.
_TOLERANCE = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 2e-2}
# An odd number, so that the check covers tiles that are not full.
_TOKENS = 5


class ModelSizes(NamedTuple):
    """The sizes that Triton compiles into its kernels, so that the check runs the model's own."""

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
            largest_size(config, "num_key_value_heads") or heads,
            head_size(config) // 2 * 2,
            getattr(config, "intermediate_size", None) or config.hidden_size,
            config.vocab_size,
            "gelu_tanh" if "gelu" in str(activation) else "silu",
        )


@functools.cache
def choose_ops(
    device: torch.device, dtype: torch.dtype, sizes: ModelSizes
) -> tuple[TorchOps, str | None]:
    """Returns the operations, and on CUDA the reason if they are not Triton's."""
    if device.type != "cuda":
        return TORCH_OPS, None
    if torch.cuda.get_device_capability(device) < (8, 0):
        return TORCH_OPS, "Triton needs an Ampere card or a later one"
    try:
        from llm.modeling.ops.cuda import TritonOps

        ops = TritonOps()
        wrong = wrong_operation(ops, device, dtype, sizes)
    except Exception as error:  # a missing package, C compiler or header, or Triton's own errors
        if is_out_of_memory(error):
            raise
        return TORCH_OPS, f"Triton fails here with {type(error).__name__}: {first_line(error):.120}"
    if wrong:
        return TORCH_OPS, f"the {wrong} that Triton computes here differs from torch's"
    return ops, None


@torch.no_grad()
def wrong_operation(
    ops: TorchOps, device: torch.device, dtype: torch.dtype, sizes: ModelSizes
) -> str | None:
    """The first operation whose result in `dtype` differs from torch's in fp32, if any."""
    with torch.autocast(device.type, enabled=False):
        found = _results(ops, sizes, device, dtype, dtype)
        exact = _results(TORCH_OPS, sizes, device, dtype, torch.float32)
        for (name, ours), (_, theirs) in zip(found, exact, strict=True):
            for a, b in zip(ours, theirs, strict=True):
                if not (a.float() - b).norm() <= _TOLERANCE[dtype] * b.norm():
                    return name
    return None


def _results(
    ops: TorchOps,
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
    yield "rotation", ops.rotate(query, key, cos, sin, 1)
    yield "rotation's gradient", ops.rotate(query, key, cos, sin, -1)
    gate, up, grad = (draw(sizes.mlp_width) for _ in range(3))
    yield "gate", (ops.gate(sizes.activation, gate, up),)
    yield "gate's gradient", ops.gate_backward(sizes.activation, gate, up, grad)
    yield "weight gradient", (ops.weight_gradient(draw(24), draw(8), torch.float32),)
    targets = torch.linspace(0, sizes.vocabulary - 1, _TOKENS).long().to(device)
    yield "loss", ops.cross_entropy(4 * draw(sizes.vocabulary), targets, 2.0)
