"""Writes a model's tensors as safetensors shards, holding one shard at a time."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, revert_weight_conversion

SHARD_SIZE = 5 * 10**9


def file_conversions(model: Any) -> list[Any]:
    """The conversions from the layout of the model's files, which saving it reverts."""
    # For a model that was not loaded, transformers would search every module again on each call.
    if getattr(model, "_weight_conversions", None) is None:
        usual = get_model_conversion_mapping(model, add_legacy=False)
        model._weight_conversions = [each for each in usual if not isinstance(each, PrefixChange)]
    return model._weight_conversions


def in_file_layout(model: Any, tensors: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Converts tensors from the model's names and layout to those that its files use."""
    converted = revert_weight_conversion(model, tensors) if file_conversions(model) else tensors
    for name, tensor in converted.items():
        is_part = tensor.nbytes < tensor.untyped_storage().nbytes()  # as one expert of many is
        yield name, tensor.clone() if is_part else tensor


class ShardFile(NamedTuple):
    file: str
    keys: list[str]
    size: int


def write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path, limit: int) -> int:
    """Returns the number of shards. Only a single tensor can make one exceed `limit` bytes."""
    name_shards(shards := write_unnamed(tensors, folder, limit), folder)
    return len(shards)


def add_tensors(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    """Adds shards to a model that is saved already, and renumbers them all."""
    if not (added := write_unnamed(tensors, folder, SHARD_SIZE)):
        return
    saved = []
    for file in sorted(folder.glob("model*.safetensors")):
        with safe_open(file, "pt") as shard:
            keys = list(shard.keys())
            size = sum(shard.get_tensor(key).nbytes for key in keys)
        saved.append(ShardFile(file.name, keys, size))
    name_shards([*saved, *added], folder)


def write_unnamed(
    tensors: Iterable[tuple[str, Tensor]], folder: Path, limit: int, writer: int = 0
) -> list[ShardFile]:
    """The final names hold the shards' count, which is known only once all are written."""
    written: list[ShardFile] = []
    for shard in filter(None, in_shards(tensors, limit)):
        save_file(shard, folder / (file := f"{writer}-{len(written)}"), {"format": "pt"})
        written.append(ShardFile(file, list(shard), sum(each.nbytes for each in shard.values())))
    return written


def name_shards(shards: Sequence[ShardFile], folder: Path) -> None:
    count, places = len(shards), dict[str, str]()
    for number, shard in enumerate(shards):
        part = f"-{number + 1:05}-of-{count:05}" if count > 1 else ""
        (folder / shard.file).rename(folder / (name := f"model{part}.safetensors"))
        places |= dict.fromkeys(shard.keys, name)
    if count > 1:
        total = sum(shard.size for shard in shards)
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2), "utf-8")


def in_shards(tensors: Iterable[tuple[str, Tensor]], limit: int) -> Iterator[dict[str, Tensor]]:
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
