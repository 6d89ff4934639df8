"""Writes a model's tensors as safetensors shards, holding one shard at a time."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

SHARD_SIZE = 5 * 10**9


def on_disk(model: Any, tensors: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Under the names and in the layout that the model's family has in files."""
    for name, tensor in revert_weight_conversion(model, tensors).items():
        is_part = tensor.nbytes < tensor.untyped_storage().nbytes()  # as one expert of many is
        yield name, tensor.clone() if is_part else tensor


def write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path, limit: int) -> int:
    """Returns the number of shards. Only a single tensor can make one exceed `limit` bytes."""
    written: list[list[str]] = []
    total = 0
    for shard in _shards(tensors, limit):
        save_file(shard, folder / str(len(written)), {"format": "pt"})
        written.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
    # Their names hold their count, which is known only now.
    count = len(written)
    places: dict[str, str] = {}
    for number, keys in enumerate(written):
        part = f"-{number + 1:05}-of-{count:05}" if count > 1 else ""
        (folder / str(number)).rename(folder / (name := f"model{part}.safetensors"))
        places |= dict.fromkeys(keys, name)
    if count > 1:
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2), "utf-8")
    return count


def _shards(tensors: Iterable[tuple[str, Tensor]], limit: int) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > limit:
            yield shard
            shard.clear()
            size = 0
        shard[name] = tensor.contiguous()
        size += tensor.nbytes
    yield shard
