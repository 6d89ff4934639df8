"""Saves and loads a model-parallel run's weights, as a plain Hugging Face folder or adapter."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor

from llm.checkpoint.weights import in_dtype, load_weights, save_config, save_weights
from llm.errors import InputError
from llm.parallel.weight_shard import local_tensor
from llm.weight_formats.huggingface import TensorFiles
from llm.weight_formats.shards import SHARD_SIZE, in_file_layout, name_shards, write_unnamed


def save_sharded_weights(parallel: Any, folder: Path, dtype: torch.dtype | None) -> None:
    """Like `save_weights`. Every rank calls it, and one rank of each pipeline stage writes."""
    ranks, whole = parallel.ranks, parallel.full_model
    writes = ranks.data_rank == ranks.tensor_rank == 0
    if isinstance(whole, PeftModel):
        trained = parallel.full_weights(p for p in parallel.weight_shards if p.weight.requires_grad)
        own = {name: tensor.cpu() for name, tensor in trained if writes}
        for part in ranks.gather(own):
            whole.load_state_dict(part, strict=False)
        if ranks.rank == 0:
            save_weights(whole, folder)
        return

    def tensors() -> Iterator[tuple[str, Tensor]]:
        pieces = list(filter(parallel.is_saved_here, parallel.weight_shards))
        for piece, (name, tensor) in zip(pieces, parallel.full_weights(pieces), strict=True):
            if writes:
                if dtype:
                    tensor = in_dtype(name, tensor, dtype, piece.weight.requires_grad)
                tensor = tensor.to("cpu", copy=True)
                yield from in_file_layout(whole, {name: tensor}) if dtype else [(name, tensor)]
        if ranks.rank == 0:
            kept, buffers = whole.state_dict(), parallel.runner.model.named_buffers()
            saved = {name: buffer.cpu() for name, buffer in buffers if name in kept}
            yield from in_file_layout(whole, saved) if dtype else saved.items()

    size = sum(w.numel() * (dtype or w.dtype).itemsize for w in whole.parameters())
    written = write_unnamed(tensors(), folder, min(size // ranks.size, SHARD_SIZE), ranks.rank)
    shards = [shard for part in ranks.gather(written) for shard in part]
    if ranks.rank == 0:
        name_shards(shards, folder)
        whole.config.architectures = [type(whole).__name__]
        save_config(whole.config, dtype or whole.dtype, folder)


def load_sharded_weights(parallel: Any, folder: Path) -> None:
    """Like `load_weights`. Files are memory-mapped, so each rank reads little but its shards."""
    if isinstance(parallel.full_model, PeftModel):
        load_weights(parallel.full_model, folder)
        for piece in (piece for piece in parallel.weight_shards if piece.weight.requires_grad):
            local_tensor(piece.weight).copy_(
                piece.cut(parallel.full_model.get_parameter(piece.name).detach())
            )
        return
    files = TensorFiles(str(folder))
    for piece in parallel.weight_shards:
        if piece.name not in files.places or (saved := files.read(piece.name)).shape != piece.shape:
            raise InputError(
                f"{folder} does not fit this model: {piece.name} differs. Use the model and the "
                "arguments that wrote it."
            )
        local_tensor(piece.weight).copy_(piece.cut(saved))
