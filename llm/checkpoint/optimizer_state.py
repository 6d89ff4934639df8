"""The optimizer's state by weight name, which any layout can save and any other can load.

Without model parallelism it is one torch file. With it, it is a torch distributed checkpoint in
safetensors: each rank writes its own shards, with their offsets in the full tensor.
"""

import json
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from llm.parallel.data_parallel import DataParallel
from llm.parallel.weight_shard import WeightShard, local_tensor
from llm.weight_formats.shards import in_shards

_SINGLE_FILE, _SHARDED_FOLDER = "optimizer.pt", "optimizer"
_STEP = "step"
# A rank copies one file's tensors to the host at a time.
_FILE_BYTES = 2**30

# A tensor that this rank holds, with the whole one's shape and its offsets there.
_Parts = dict[str, tuple[Tensor, torch.Size, tuple[int, ...]]]


def save_optimizer_state(optimizer: Any, parallel: DataParallel, folder: Path) -> None:
    """Every rank calls it."""
    shards, states = _in_order(optimizer, parallel), optimizer.state_dict()["state"]
    if not parallel.ranks.parallel_dims.splits_model:
        if parallel.ranks.rank == 0:
            torch.save(
                {shards[n].name: state for n, state in states.items()}, folder / _SINGLE_FILE
            )
        return
    parts: _Parts = {}
    for number, state in states.items():
        if (shard := shards[number]).is_first and local_tensor(shard.weight).numel():
            parts |= _parts(shard, state, counts=not any(shard.offsets))
    # torch's writer would hold all of this rank's state on the host, and then its bytes too.
    files = list(filter(None, map(list, in_shards(_tensors(parts).items(), _FILE_BYTES))))
    for number, keys in enumerate(files, 1):
        offsets = {key: {"saved_offsets": parts[key][2]} for key in keys}
        metadata = {"DCP_SHARDING_INFO": json.dumps(offsets), "DCP_VERSION": "1.0", "format": "pt"}
        name = f"shard-{parallel.ranks.rank + 1:05}-model-{number:05}-of-{len(files):05}"
        (folder / _SHARDED_FOLDER).mkdir(exist_ok=True)
        tensors = {key: parts[key][0].contiguous() for key in keys}
        save_file(tensors, folder / _SHARDED_FOLDER / f"{name}.safetensors", metadata)


def load_optimizer_state(optimizer: Any, states: dict[int, dict[str, Any]]) -> None:
    whole = optimizer.state_dict() | {"state": states}
    if not getattr(optimizer, "is_paged", False):
        optimizer.load_state_dict(whole)
        return
    # bitsandbytes would load them into plain device memory, which paging is there to spare.
    optimizer.load_state_dict(whole, move_to_device=False)
    for weight, state in optimizer.state.items():
        for name, value in state.items():
            if name in ("state1", "state2"):
                state[name] = optimizer.get_state_buffer(weight, value.dtype).copy_(value)
            elif isinstance(value, Tensor):
                state[name] = value.to(weight.device)


def read_optimizer_state(
    optimizer: Any, parallel: DataParallel, folder: Path
) -> dict[int, dict[str, Any]]:
    """The `state` of this optimizer's state dict."""
    shards = dict(enumerate(_in_order(optimizer, parallel)))
    if not (folder / _SINGLE_FILE).exists():
        return _read_sharded(shards, folder / _SHARDED_FOLDER)
    splits_model = parallel.ranks.parallel_dims.splits_model
    saved = torch.load(folder / _SINGLE_FILE, "cpu", weights_only=True, mmap=splits_model)
    states = {number: saved[shard.name] for number, shard in shards.items() if shard.name in saved}
    if splits_model:
        for number, whole in states.items():
            states[number] = _empty(shards[number], whole)
            for field, tensor in states[number].items():
                local_tensor(tensor).copy_(
                    whole[field] if field == _STEP else shards[number].cut(whole[field])
                )
    return states


def _read_sharded(shards: dict[int, WeightShard], folder: Path) -> dict[int, dict[str, Any]]:
    if not folder.exists():  # plain SGD has no state
        return {}
    reader, fields = dcp.HuggingFaceStorageReader(str(folder)), dict[str, list[str]]()
    for key in reader.read_metadata().state_dict_metadata:
        name, _, field = key.rpartition("/")
        fields.setdefault(name, []).append(field)
    states = {n: _empty(p, fields[p.name]) for n, p in shards.items() if p.name in fields}
    parts: _Parts = {}
    for number, state in states.items():
        parts |= _parts(shards[number], state, counts=True)
    try:
        with warnings.catch_warnings(action="ignore"):  # that ranks read without each other
            dcp.load(_tensors(parts), storage_reader=reader, planner=_Loader(parts), no_dist=True)
    except dcp.CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None
    return states


def _in_order(optimizer: Any, parallel: DataParallel) -> list[WeightShard]:
    """The optimizer's weights, in the order in which its state dict numbers them."""
    shards = {shard.weight: shard for shard in parallel.weight_shards}
    return [shards[weight] for group in optimizer.param_groups for weight in group["params"]]


def _empty(shard: WeightShard, fields: Any) -> dict[str, Any]:
    return {f: torch.zeros(()) if f == _STEP else torch.zeros_like(shard.weight) for f in fields}


def _parts(shard: WeightShard, state: dict[str, Any], counts: bool) -> _Parts:
    """With `counts`, the step count is included. All shards of a weight have the same one."""
    parts: _Parts = {}
    for field, tensor in state.items():
        if field != _STEP and tensor is not None:
            parts[f"{shard.name}/{field}"] = local_tensor(tensor), shard.shape, shard.offsets
        elif field == _STEP and counts:
            parts[f"{shard.name}/{field}"] = tensor.view(1), torch.Size([1]), (0,)
    return {key: part for key, part in parts.items() if part[0].numel()}


def _tensors(parts: _Parts) -> dict[str, Any]:
    return {key: part[0] for key, part in parts.items()}


def _chunk(tensor: Tensor, offsets: tuple[int, ...]) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(offsets), tensor.shape)


class _Loader(dcp.DefaultLoadPlanner):
    def __init__(self, parts: _Parts) -> None:
        super().__init__(flatten_state_dict=False)
        self.parts = parts

    def create_local_plan(self) -> dcp.LoadPlan:
        saved: Any = self.metadata
        items = []
        for key, (tensor, shape, offsets) in self.parts.items():
            stored = saved.state_dict_metadata[key]
            if sum(chunk.sizes.numel() for chunk in stored.chunks) != shape.numel():
                raise ValueError(f"shards of {key} are missing")
            items += create_read_items_for_chunk_list(key, stored, [_chunk(tensor, offsets)])
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self.parts[index.fqn][0]
