"""Chooses the operations for a device. Triton's and those in C++ must first match torch's."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from llm.data.batching.layout import Layout
from llm.errors import ScullerError, first_line
from llm.modeling.attention.portable import portable_attention
from llm.modeling.devices import is_out_of_memory
from llm.modeling.ops.cpu.library import AVX512_BF16, instruction_set
from llm.modeling.ops.cpu.ops import CppOps
from llm.modeling.ops.portable import TORCH_OPS, Activation, TorchOps
from quantization.architectures import head_size, largest_size

# Relative to a result's norm. It allows a few roundings in each dtype.
_TOLERANCE = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 2e-2}
# An odd number, so that the check covers tiles that are not full.
_TOKENS = 5
# A narrower model's step is mostly Python, so it would not pay for compiling the C++ kernels.
MIN_CPP_WIDTH = 256


class ModelSizes(NamedTuple):
    """The check runs the model's own sizes, because Triton compiles them into its kernels."""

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


def choose_ops(
    config: Any, device: torch.device, dtype: torch.dtype
) -> tuple[TorchOps, str | None]:
    """Returns the operations, and a warning if faster ones exist but cannot be used."""
    if device.type == "cuda":
        ops, reason = triton_ops(device, dtype, ModelSizes.of(config))
        slower = "RoPE, the MLP's gate and the loss run as several torch operations"
    elif device.type == "cpu" and getattr(config, "hidden_size", 0) >= MIN_CPP_WIDTH:
        ops, reason = cpp_ops(dtype)
        slower = "The run uses torch's operations, which are slower than Sculler's C++ kernels"
    else:
        return TORCH_OPS, None
    return ops, reason and f"{slower}: {reason}."


@functools.cache
def cpp_ops(dtype: torch.dtype) -> tuple[TorchOps, str | None]:
    instructions = instruction_set()
    has_bf16 = instructions == AVX512_BF16
    if not instructions or not (dtype == torch.float32 or (dtype == torch.bfloat16 and has_bf16)):
        return TORCH_OPS, None
    try:
        ops = CppOps(instructions)
    except (ScullerError, OSError) as error:
        return TORCH_OPS, first_line(error).rstrip(".")
    sizes = ModelSizes(3, 1, 72, 300, 1100, "silu")  # one build serves all sizes
    if wrong := wrong_operation(ops, torch.device("cpu"), dtype, sizes):
        return TORCH_OPS, f"the {wrong} that they compute here differs from torch's"
    return ops, None


@functools.cache
def triton_ops(
    device: torch.device, dtype: torch.dtype, sizes: ModelSizes
) -> tuple[TorchOps, str | None]:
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


@torch.inference_mode(False)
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

    def draw(*shape: int, rows: int = _TOKENS) -> Tensor:
        return torch.randn(rows, *shape, generator=generator).to(rounded_to).to(device, dtype)

    query, key = (draw(heads, sizes.head_size).transpose(0, 1)[None] for heads in sizes[:2])
    cos, sin = (draw(sizes.head_size // 2).repeat(1, 1, 2) for _ in range(2))
    yield "rotation", ops.rotate(query, key, cos, sin, 1)
    yield "rotation's gradient", ops.rotate(query, key, cos, sin, -1)
    gate, up, grad = (draw(sizes.mlp_width) for _ in range(3))
    yield "gate", (ops.gate(sizes.activation, gate, up),)
    yield "gate's gradient", ops.gate_backward(sizes.activation, gate, up, grad)
    yield "weight gradient", (ops.weight_gradient(draw(136), draw(8), torch.float32),)
    targets = torch.linspace(0, sizes.vocabulary - 1, _TOKENS).long().to(device)
    yield "loss", ops.cross_entropy(4 * draw(sizes.vocabulary), targets, 2.0)
    if device.type != "cpu":  # the others are torch's own there
        return
    output, inverse = ops.rms_norm(gate, up[0], 1e-5)
    yield "norm", (output, ops.rms_norm_backward(gate, up[0], inverse, up))
    x, low = draw(sizes.mlp_width, rows=53), draw(7, rows=53)
    terms = [(x, draw(sizes.mlp_width, rows=70).T), (low, draw(70, rows=7).float())]
    yield "matmul", (ops.matmul(x.new_empty(53, 70), terms, draw(70)[0], 0.5),)

    query, cache = draw(4, sizes.head_size, rows=1), draw(2, 2, sizes.head_size, rows=42)
    slots, layout = torch.arange(41, 0, -2), Layout(prefix=20)
    layout.add(1)
    if decode := ops.decoding_attention_for(query):
        yield "decoding", (decode(query, cache, slots, torch.tensor([0, len(slots)]), 0.1),)
    else:
        yield (
            "decoding",
            (portable_attention(query, cache[slots, 0], cache[slots, 1], layout, 0.1),),
        )

    layout = Layout(prefix=3)
    parent = layout.add(70)
    for length, ancestors in ((9, parent), (21, parent), (17, ())):
        layout.add(length, ancestors)
    grad = draw(4, sizes.head_size, rows=layout.length)
    query = draw(4, sizes.head_size, rows=layout.length)
    key, value = (draw(2, sizes.head_size, rows=layout.past + layout.length) for _ in range(2))
    inputs = [x.requires_grad_() for x in (query, key, value)]
    for window in (None, 40):
        with torch.enable_grad():
            attend = ops.attention_for(grad) or portable_attention
            output = attend(query, key, value, layout, sizes.head_size**-0.5, window)
        yield "attention", (output, *torch.autograd.grad(output, inputs, grad))
