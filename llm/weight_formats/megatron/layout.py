"""How Megatron names a model's weights, joins them, and splits them over ranks."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from llm.weight_formats.huggingface import EMBEDDING, HEAD
from quantization.architectures import head_size

TRACKER_FILE, RANK_FILE = "latest_checkpointed_iteration.txt", "model_optim_rng.pt"
# Beside the iterations: transformers' config and tokenizer, which Megatron has no place for.
HF_FOLDER = "huggingface"
NORM = "model.norm.weight"


class LayerModule(NamedTuple):
    """A module of a decoder layer. Its first name is the one written, and all are read."""

    # Transformer Engine's name, which is Megatron's default, and then any other of the local build.
    current: tuple[str, ...]
    legacy: tuple[str, ...]
    # transformers' modules in it.
    members: tuple[str, ...]
    # The dimension of its weight that tensor ranks split, if any.
    split: int | None

    def name(self, legacy: bool, transformer_impl: str) -> str:
        return self.legacy[0] if legacy else self.current[-1 if transformer_impl == "local" else 0]


LAYER_MODULES = (
    LayerModule(
        ("self_attention.linear_qkv.layer_norm_", "input_layernorm."),
        ("input_norm.", "input_layernorm."),
        ("input_layernorm",),
        None,
    ),
    LayerModule(
        ("self_attention.linear_qkv.",),
        ("self_attention.query_key_value.",),
        ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        0,
    ),
    LayerModule(
        ("self_attention.linear_proj.",), ("self_attention.dense.",), ("self_attn.o_proj",), 1
    ),
    LayerModule(
        ("mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm."),
        ("post_attention_norm.", "post_attention_layernorm."),
        ("post_attention_layernorm",),
        None,
    ),
    LayerModule(("mlp.linear_fc1.",), ("mlp.dense_h_to_4h.",), ("mlp.gate_proj", "mlp.up_proj"), 0),
    LayerModule(("mlp.linear_fc2.",), ("mlp.dense_4h_to_h.",), ("mlp.down_proj",), 1),
)
# The start of a layer's keys: current, then legacy.
LAYER_PREFIXES = ("decoder.layers.", "language_model.encoder.layers.")
# Current, legacy, and then other names that are only read.
OUTER_WEIGHTS = {
    EMBEDDING: (
        "embedding.word_embeddings.weight",
        "language_model.embedding.word_embeddings.weight",
    ),
    NORM: (
        "decoder.final_layernorm.weight",
        "language_model.encoder.final_norm.weight",
        "language_model.encoder.final_layernorm.weight",
    ),
    HEAD: ("output_layer.weight", "language_model.output_layer.weight"),
}
# A legacy model's copy of a tied embedding, on the last of several stages.
TIED_COPY = "word_embeddings_for_head.weight"


@dataclass(frozen=True)
class MegatronSplit:
    tensor: int = 1
    pipeline: int = 1
    # The chunks of layers on each pipeline stage.
    virtual: int = 1

    def file(self, iteration: Path, pipeline_rank: int, rank: int) -> Path:
        suffix = f"_{pipeline_rank:03}" if self.pipeline > 1 else ""
        return iteration / f"mp_rank_{rank:02}{suffix}" / RANK_FILE

    def chunks(self) -> Iterator[tuple[int, str]]:
        """Each model chunk's pipeline rank and key in the file, in the order of their layers."""
        for number in range(self.virtual):
            for pipeline_rank in range(self.pipeline):
                yield pipeline_rank, f"model{number}" if self.virtual > 1 else "model"

    def faults(self, config: Any) -> Iterator[str]:
        sizes = {"key heads": config.num_key_value_heads, "MLP channels": config.intermediate_size}
        for what, size in sizes.items():
            if size % self.tensor:
                yield f"A tensor degree of {self.tensor} does not divide the model's {size} {what}."
        if config.num_hidden_layers % (self.pipeline * self.virtual):
            yield (
                f"{self.pipeline} pipeline stages of {self.virtual} chunk(s) do not divide the "
                f"model's {config.num_hidden_layers} layers."
            )


def required_weights(layers: int, is_tied: bool) -> list[str]:
    """transformers' names of all weights that such a model must have."""
    members = [member for module in LAYER_MODULES for member in module.members]
    inner = [f"model.layers.{n}.{member}.weight" for n in range(layers) for member in members]
    return [EMBEDDING, *inner, NORM] if is_tied else [EMBEDDING, *inner, NORM, HEAD]


def biased_modules(names: Iterable[str]) -> set[str]:
    """The last names of the modules that have a bias, such as `q_proj`."""
    return {name.split(".")[-2] for name in names if name.endswith(".bias")}


def shard_for_rank(
    part: LayerModule, field: str, members: Sequence[Tensor], groups: int, rank: int, ranks: int
) -> Tensor:
    """One rank's tensor. `groups` is the number of key heads."""
    if part.split is None or (part.split == 1 and field == "bias"):
        return members[0].clone()
    pieces = [member.chunk(ranks, part.split)[rank] for member in members]
    if len(pieces) == 3:  # each group's queries, then its key and its value
        return torch.cat([p.unflatten(0, (groups // ranks, -1)) for p in pieces], 1).flatten(0, 1)
    return torch.cat(pieces)


def join_shards(
    part: LayerModule, field: str, index: int, shards: Sequence[Tensor], config: Any
) -> Tensor:
    """The reverse: one of transformers' tensors, from the tensors of all ranks."""
    if part.split is None or (part.split == 1 and field == "bias"):
        return shards[0]
    if len(part.members) < 3:
        return torch.cat([each.chunk(len(part.members))[index] for each in shards], part.split)
    size = head_size(config)
    heights = [config.num_attention_heads // config.num_key_value_heads * size, size, size]
    groups = (each.unflatten(0, (-1, sum(heights))) for each in shards)
    return torch.cat([each.split(heights, 1)[index] for each in groups]).flatten(0, 1)
