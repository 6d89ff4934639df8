"""Writes a model as a Megatron checkpoint, holding one rank's weights at a time."""

import argparse
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from llm.errors import Faults, InputError
from llm.weight_formats.huggingface import EMBEDDING, HEAD, LazyModel
from llm.weight_formats.megatron import layout
from llm.weight_formats.megatron.config import megatron_args_of
from llm.weight_formats.megatron.layout import NORM, MegatronSplit

HF_TOKENIZER = "HuggingFaceTokenizer"


class MegatronWriter:
    """Building one checks that the model fits the split."""

    def __init__(
        self,
        model: LazyModel,
        split: MegatronSplit,
        divisible_by: int,
        legacy: bool,
        transformer_impl: str,
        tokenizer_type: str,
    ) -> None:
        """`transformer_impl` and `tokenizer_type` are the values of Megatron's flags."""
        self.model, self.config, self.split, self.legacy = model, model.config, split, legacy
        self.names = set(model.names())
        shape = megatron_args_of(self.config, layout.biased_modules(self.names))
        Faults(f"{fault} Choose another." for fault in split.faults(self.config)).raise_any()
        self._check_names()
        unit = divisible_by * split.tensor
        # Another tool's checkpoint knows which of its rows are real.
        shape["vocab_size"] = min(
            model.megatron_args.get("vocab_size") or 10**9, shape["vocab_size"]
        )
        self.rows = -(-shape["vocab_size"] // unit) * unit
        self.config.vocab_size = min(self.config.vocab_size, self.rows)
        self.per_chunk = self.config.num_hidden_layers // (split.pipeline * split.virtual)
        dtype = model.read(NORM).dtype
        self.args: dict[str, Any] = shape | {
            "tensor_model_parallel_size": split.tensor,
            "pipeline_model_parallel_size": split.pipeline,
            "virtual_pipeline_model_parallel_size": split.virtual if split.virtual > 1 else None,
            "num_layers_per_virtual_pipeline_stage": self.per_chunk if split.virtual > 1 else None,
            "make_vocab_size_divisible_by": divisible_by,
            "padded_vocab_size": self.rows,
            "use_legacy_models": legacy,
            "use_mcore_models": not legacy,
            "transformer_impl": "local" if legacy else transformer_impl,
            "tokenizer_type": tokenizer_type,
            "data_parallel_random_init": False,
            "params_dtype": dtype,
            "bf16": dtype == torch.bfloat16,
            "fp16": dtype == torch.float16,
            "consumed_train_samples": 0,
            "consumed_valid_samples": 0,
        }

    def write(self, folder: Path, progress: Callable[..., Any] = iter) -> int:
        """Returns the number of files. As a `release`, it starts a run at its first step."""
        split = self.split
        ranks = list(itertools.product(range(split.pipeline), range(split.tensor)))
        for pipeline_rank, rank in progress(ranks):
            content = {
                "args": argparse.Namespace(**self.args),
                "checkpoint_version": 3.0,
                "iteration": 0,
            }
            for number, (owner, key) in enumerate(split.chunks()):
                if owner == pipeline_rank:
                    content[key] = self._chunk(number, rank)
            (file := split.file(folder / "release", pipeline_rank, rank)).parent.mkdir(parents=True)
            torch.save(content, file)
        self.model.save_settings(folder / layout.HF_FOLDER)
        (folder / layout.TRACKER_FILE).write_text("release")
        return len(ranks)

    def flags(self, folder: Path) -> list[str]:
        """Those that Megatron needs to load it. Several are saved, but it does not restore them."""
        args = self.args
        flags = [
            "--load",
            str(folder),
            "--use-checkpoint-args",
            "--use-mp-args-from-checkpoint-args",
        ]
        flags += ["--transformer-impl", args["transformer_impl"]]
        flags += ["--norm-epsilon", f"{args['norm_epsilon']:g}"]
        if self.legacy:
            flags += ["--use-legacy-models", "--ckpt-format", "torch"]
        if args["use_rope_scaling"]:
            flags += [
                "--use-rope-scaling",
                "--rope-scaling-factor",
                f"{args['rope_scaling_factor']:g}",
            ]
        if factor := args["rotary_seq_len_interpolation_factor"]:
            flags += ["--rotary-seq-len-interpolation-factor", f"{factor:g}"]
        if args["tokenizer_type"] == HF_TOKENIZER and self.model.tokenizer is not None:
            flags += ["--tokenizer-model", str(folder / layout.HF_FOLDER)]
        return flags

    def _chunk(self, number: int, rank: int) -> dict[str, Any]:
        split, first = self.split, number * self.per_chunk
        tensors = {}
        if number == 0:
            tensors[layout.OUTER_WEIGHTS[EMBEDDING][self.legacy]] = self._vocabulary_shard(
                EMBEDDING, rank
            )
        for layer, part, field in itertools.product(
            range(self.per_chunk), layout.LAYER_MODULES, ("weight", "bias")
        ):
            names = [f"model.layers.{first + layer}.{member}.{field}" for member in part.members]
            if names[0] in self.names:
                members, groups = list(map(self.model.read, names)), self.config.num_key_value_heads
                name = part.name(self.legacy, self.args["transformer_impl"])
                key = f"{layout.LAYER_PREFIXES[self.legacy]}{layer}.{name}{field}"
                tensors[key] = layout.shard_for_rank(
                    part, field, members, groups, rank, split.tensor
                )
        if number == split.pipeline * split.virtual - 1:
            tensors[layout.OUTER_WEIGHTS[NORM][self.legacy]] = self.model.read(NORM).clone()
            head = layout.OUTER_WEIGHTS[HEAD][self.legacy]
            if not self.config.tie_word_embeddings:
                tensors[head] = self._vocabulary_shard(HEAD, rank)
            elif split.pipeline > 1:
                tensors[layout.TIED_COPY if self.legacy else head] = self._vocabulary_shard(
                    EMBEDDING, rank
                )
        return _nested(tensors) if self.legacy else tensors

    def _vocabulary_shard(self, name: str, rank: int) -> Tensor:
        """Padding repeats the last row, as in Megatron's own converter."""
        whole, size = self.model.read(name), self.rows // self.split.tensor
        return whole[torch.arange(rank * size, (rank + 1) * size).clamp(max=len(whole) - 1)]

    def _check_names(self) -> None:
        config = self.config
        wanted = set(layout.required_weights(config.num_hidden_layers, config.tie_word_embeddings))
        biases = {name.replace(".weight", ".bias") for name in wanted if ".layers." in name}
        spare = self.names - wanted - biases - {HEAD}
        if odd := (wanted - self.names) | {name for name in spare if not name.endswith("inv_freq")}:
            state = "has" if min(odd) in self.names else "lacks"
            raise InputError(
                f"The model {state} {min(odd)}. Give a whole Llama- or Qwen2-shaped one."
            )


def _nested(tensors: dict[str, Tensor]) -> dict[str, Any]:
    """A legacy file has a dictionary for each part, but a flat one for the encoder."""
    tree: dict[str, Any] = {}
    for key, tensor in tensors.items():
        *path, last = key.split(".", 2 if ".encoder." in key else -1)
        branch = tree
        for name in path:
            branch = branch.setdefault(name, {})
        branch[last] = tensor
    return tree
