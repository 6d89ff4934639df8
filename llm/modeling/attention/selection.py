"""Chooses between the variable-length flash kernel and portable attention."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from llm.data.batching.layout import Layout
from llm.errors import first_line
from llm.modeling.attention.portable import portable_attention
from llm.modeling.attention.varlen import varlen_attention


def head_sizes(decoder: nn.Module) -> set[int]:
    """The sizes that the decoder's attention modules have for queries, keys or values."""
    sizes = set()
    for module in decoder.modules():
        if hasattr(module, "is_causal"):
            names = ("qk_head_dim", "v_head_dim", "head_dim", "head_size")
            sizes.add(max(getattr(module, name, None) or 0 for name in names))
    return sizes - {0}


def why_not_varlen(
    device: torch.device, dtype: torch.dtype, head_size: int, has_sinks: bool = False
) -> str | None:
    """Compares the variable-length kernel with the portable path. Returns the problem, if any."""
    if dtype == torch.float32:
        return "it needs bf16 or fp16"
    shallow, deep = Layout(), Layout()
    parent = shallow.add(21)
    for length, ancestors in ((9, parent), (40, parent), (17, ())):
        shallow.add(length, ancestors)
    parent = deep.add(19, deep.add(41))
    for _ in range(3):
        deep.add(9, parent)
    generator = torch.Generator().manual_seed(0)
    query, key, value, grad_output = (
        torch.randn(deep.length, heads, head_size, generator=generator).to(device, dtype)
        for heads in (4, 2, 2, 4)
    )
    sinks = [torch.arange(4).to(device, dtype)] if has_sinks else []

    def outcome(attend: Any, layout: Layout, window: int | None, as_type: torch.dtype) -> Tensor:
        inputs = [x.to(as_type).detach().requires_grad_() for x in (query, key, value, *sinks)]
        output = attend(*inputs[:3], layout, 0.7 * head_size**-0.5, window, *inputs[3:])
        gradients = torch.autograd.grad(output, inputs, grad_output.to(as_type))
        return torch.cat([x.detach().float().flatten() for x in (output, *gradients)])

    for layout, window in itertools.product((shallow, deep), (None, 12)):
        try:
            with torch.enable_grad():
                fast = outcome(varlen_attention, layout, window, dtype)
                exact = outcome(portable_attention, layout, window, torch.float32)
        except (RuntimeError, TypeError, ValueError, ImportError) as error:
            return f"it fails here with {type(error).__name__}: {first_line(error):.120}"
        if not (fast - exact).norm() < 0.02 * exact.norm():
            return "its result differs from the portable path's"
    return None
