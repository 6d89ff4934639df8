"""Tensor and sequence parallelism: each rank has some heads, MLP channels and vocabulary.

Inside a block, weights and activations are plain local tensors, so the fused layers run as they
are, and a new batch length costs no planning. DTensor moves the activations between blocks.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from llm.modeling.lm_head import VocabularyShard
from llm.modeling.loading.deferred import replace_weight
from llm.modeling.precision import compute_dtype
from llm.parallel.plan import ParallelPlan, shard_range

# A tensor's placement before and after a collective.
Route = tuple[Placement, Placement]


def apply_tensor_parallel(plan: ParallelPlan, mesh: Any) -> VocabularyShard:
    """Shrinks a model on `meta` to this rank's part, and adds the collectives around its blocks."""
    core, rank, ranks = plan.core, mesh.get_local_rank(), mesh.size()
    decoder = core.get_decoder()
    rows = shard_range(len(decoder.embed_tokens.weight), rank, ranks)
    for name, weight in plan.model.named_parameters():
        if (dim := plan.split_dim(name)) is not None:
            size = len(shard_range(weight.shape[dim], rank, ranks))
            replace_weight(weight, weight.detach().narrow(dim, 0, size).clone())
    for layer in (module for module in core.modules() if isinstance(module, nn.Linear)):
        layer.out_features, layer.in_features = layer.weight.shape

    collectives = _Collectives(mesh, Shard(1) if plan.sequence_parallel else Replicate())
    for layer in decoder.layers:
        for block, last in ((layer.self_attn, "o_proj"), (layer.mlp, "down_proj")):
            block.register_forward_pre_hook(collectives.before_block, with_kwargs=True)
            block.register_forward_hook(
                functools.partial(collectives.after_block, getattr(block, last))
            )
    decoder.norm.register_forward_hook(lambda _, __, output: collectives.enter(output))
    embedding = decoder.embed_tokens
    embedding.forward = functools.partial(_embed, embedding, rows, collectives)
    padding = embedding.padding_idx
    embedding.padding_idx = rows.index(padding) if padding is not None and padding in rows else None

    return VocabularyShard(
        rows.start, ranks, lambda values: _redistribute(values[None], mesh, (Shard(0), Replicate()))
    )


class _Collectives:
    """What runs around each block. `outside` is the activations' placement between blocks."""

    def __init__(self, mesh: Any, outside: Placement) -> None:
        self.mesh = mesh
        self.spread, self.summed = (outside, Replicate()), (Partial(), outside)

    def enter(self, x: Tensor) -> Tensor:
        return _Redistribute.apply(x.to(compute_dtype(x)), self.mesh, self.spread, self.summed)

    def leave(self, x: Tensor) -> Tensor:
        return _Redistribute.apply(x, self.mesh, self.summed, self.spread)

    def before_block(self, block: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if args:
            return (self.enter(args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": self.enter(kwargs["hidden_states"])}

    def after_block(self, last: Any, block: nn.Module, args: Any, output: Any) -> Any:
        term = output[0] if isinstance(output, tuple) else output
        if last.bias is not None:  # each rank has added all of it
            term = term - (last.bias * (1 - 1 / self.mesh.size())).to(term.dtype)
        return (self.leave(term), *output[1:]) if isinstance(output, tuple) else self.leave(term)


def _embed(embedding: Any, rows: range, collectives: _Collectives, tokens: Tensor) -> Tensor:
    is_local = (tokens >= rows.start) & (tokens < rows.stop)
    found = type(embedding).forward(embedding, (tokens - rows.start) * is_local)
    return collectives.leave(found * is_local.unsqueeze(-1))


def _redistribute(x: Tensor, mesh: Any, route: Route) -> Tensor:
    placed = DTensor.from_local(x.detach().contiguous(), mesh, [route[0]], run_check=False)
    return placed.redistribute(mesh, [route[1]]).to_local()


class _Redistribute(torch.autograd.Function):
    """Names the gradient's route explicitly, since versions of DTensor infer it differently."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mesh: Any, there: Route, back: Route) -> Tensor:
        ctx.mesh, ctx.back = mesh, back
        return _redistribute(x, mesh, there)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _redistribute(grad, ctx.mesh, ctx.back), None, None, None
