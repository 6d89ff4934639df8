"""Training a model that no rank holds whole: FSDP (ZeRO), tensor and pipeline parallelism."""

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from peft import PeftModel
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from llm.checks import CheckResult
from llm.data.batching.batches import Batch
from llm.modeling import startup_check, structure
from llm.modeling.fingerprint import checksums
from llm.modeling.loading import deferred
from llm.modeling.loading.builder import origin_of
from llm.modeling.precision import Precision
from llm.parallel.data_parallel import DataParallel
from llm.parallel.fsdp import Fsdp
from llm.parallel.gradient_sum import all_reduce_sum, gradients_of
from llm.parallel.pipeline import ModelChunk, Pipeline
from llm.parallel.plan import ParallelPlan, shard_range
from llm.parallel.process_group import leave_timeout_to_watchdog
from llm.parallel.ranks import Ranks
from llm.parallel.tensor_parallel import apply_tensor_parallel
from llm.parallel.weight_shard import WeightShard, local_tensor
from llm.stored import digest


class ModelParallel(DataParallel):
    """Splits the model in place when it is built, and loads this rank's part layer by layer."""

    def __init__(
        self, plan: ParallelPlan, precision: Precision, device: torch.device, ranks: Ranks
    ) -> None:
        self.plan, self.dims = plan, plan.parallel_dims
        model, dims = plan.model, plan.parallel_dims
        self.mesh = init_device_mesh(
            device.type,
            (dims.pipeline, dims.data // dims.data_shards, dims.data_shards, dims.tensor),
            mesh_dim_names=("pipeline", "replica", "shard", "tensor"),
        )
        for group in self.mesh.get_all_groups():
            leave_timeout_to_watchdog(group)
        initialized = (w for w in model.parameters() if w.requires_grad and not w.is_meta)
        ranks.broadcast_from_rank_zero(initialized, device)
        held = deferred.move_to_meta(model)
        full_model = copy.deepcopy(model)
        for name, weight in full_model.named_parameters():
            if weight.requires_grad and isinstance(full_model, PeftModel):
                deferred.replace_weight(weight, held[name].cpu())  # an adapter is small

        vocabulary = apply_tensor_parallel(plan, self.mesh["tensor"]) if dims.tensor > 1 else None
        super().__init__(plan.runner(precision, device), ranks, plan.args)
        self.full_model, self.runner.vocabulary_shard = full_model, vocabulary
        self.chunks = {
            n: ModelChunk(plan.modules_of(n)) for n in plan.chunks_on(ranks.pipeline_rank)
        }
        self.sharding = Fsdp(self.runner, dims, self.mesh) if dims.zero_stage else None
        self._checksums = self._load(held)
        self._shards = [
            self._shard_of(name, weight)
            for name, weight in model.named_parameters()
            if not weight.is_meta
        ]
        # `_tied_group` joins the first and the last pipeline stage, which share a tied embedding.
        self.pipeline = self._tied_group = None
        if dims.pipeline == 1:
            self.runner.with_gathered_weights = self.chunks[0]
            return
        embedding = structure.unwrap_peft(full_model).get_input_embeddings().weight
        dtype = precision.compute if self.sharding else embedding.dtype
        self.pipeline = Pipeline(
            plan, self.runner, self.chunks, self.mesh.get_group("pipeline"), dtype
        )
        if self._is_tied and embedding.requires_grad:
            pairs = self.mesh.mesh.flatten(1)[[0, -1]].T.tolist()
            self._tied_group, _ = dist.new_subgroups_by_enumeration(pairs)
            leave_timeout_to_watchdog(self._tied_group)

    def check_fast_path(self) -> CheckResult:
        if self.dims.tensor > 1 or self.dims.pipeline > 1:
            reason = "the model's own code cannot run under tensor or pipeline parallelism"
            return CheckResult(startup_check.NAME, "skipped", reason)
        result = super().check_fast_path()
        if self.sharding:
            self.sharding.reset()
        return result

    @property
    def weight_shards(self) -> list[WeightShard]:
        return self._shards

    @property
    def trained(self) -> list[Tensor]:
        return [shard.weight for shard in self.weight_shards if shard.weight.requires_grad]

    def fingerprint(self, weights: Iterable[Tensor]) -> str:
        names = {weight: name for name, weight in self.full_model.named_parameters()}
        return digest(str([n for weight in weights for n in self._checksums[names[weight]]]))

    def broadcast_weights(self) -> None:
        """Does nothing, since all ranks cut their shards from the same weights."""

    def pad_micro_batches(self, batches: list[Batch]) -> list[Batch]:
        count = self.ranks.largest(len(batches))
        count += -count % self.dims.pipeline
        multiple = self.dims.tensor if self.plan.sequence_parallel else 1
        fillers = (Batch.filler(self.runner.flat) for _ in range(count - len(batches)))
        return [batch.filled(multiple) for batch in (*batches, *fillers)]

    def accumulate(
        self, batches: Sequence[Batch], run: Callable[[Batch], Tensor], count: int, scale: float
    ) -> Tensor:
        total = torch.zeros((), device=self.runner.device)
        if self.pipeline:
            weight = scale / max(count, 1)
            losses = self.pipeline.run(batches, lambda b: self.criterion.loss(b, weight), weight)
            return sum(losses, total) / max(count, 1)
        for batch in batches:
            if self.sharding:
                self.sharding.before_batch(is_last=batch is batches[-1])
            total += run(batch)
        return total

    def overlap_next_backward(self) -> None:
        """Does nothing. FSDP overlaps its own communication."""

    def all_reduce_gradients(self) -> None:
        """FSDP has summed over the data ranks already, if it is on."""
        trained = [shard for shard in self.weight_shards if shard.weight.requires_grad]
        sums = []
        if self.dims.data > 1 and not self.sharding:
            sums.append((self.mesh.get_group("replica"), trained))
        if self.dims.tensor > 1:
            partial = [shard for shard in trained if self.plan.is_partial(shard.name)]
            sums.append((self.mesh.get_group("tensor"), partial))
        if self._tied_group is not None:
            sums.append(
                (
                    self._tied_group,
                    [shard for shard in trained if self._is_tied_embedding(shard.name)],
                )
            )
        for group, shards in sums:
            gradients = gradients_of([shard.weight for shard in shards])
            all_reduce_sum(group, list(map(local_tensor, gradients)), self.runner.device)

    def own_norm(self, gradients: Sequence[Tensor]) -> Tensor:
        own = [
            local_tensor(p.weight.grad)
            for p in self.weight_shards
            if p.is_first and p.weight.grad is not None
        ]
        return torch.nn.utils.get_total_norm([g for g in own if g.numel()])

    def whole_norm(self, own_norm: float) -> float:
        norms = (each for (each,) in self.ranks.gather_numbers([own_norm]))
        return torch.tensor(math.hypot(*norms)).item()  # rounded to fp32, as in one process

    def with_whole_model(self, work: Callable[[], Any]) -> Any:
        """Only for sharding. Each rank holds all weights meanwhile, in the computation's dtype."""
        assert self.sharding and self.dims.tensor == self.dims.pipeline == 1
        sharding = self.sharding

        def gathered() -> Any:
            with sharding.gathering_layers():
                return work()

        try:
            with torch.no_grad():
                return self.runner.with_gathered_weights(gathered)
        finally:
            sharding.reset()

    def _map_batches(
        self,
        function: Callable[[Batch], Any],
        batches: Iterable[Batch],
        is_stopped: Callable[[], Any],
    ) -> Iterator[tuple[Batch, Any]]:
        stream = iter(batches)
        # Four rounds at a time keep a pipeline's stages busy for most of it.
        size = 4 * self.dims.pipeline if self.pipeline else 1
        while group := self.pad_micro_batches(list(itertools.islice(stream, size))):
            if self.ranks.largest(bool(is_stopped())):
                break
            if self.pipeline:
                yield from itertools.zip_longest(group, self.pipeline.run(group, function))
            else:
                yield from super()._map_batches(function, group, lambda: False)
        if self.sharding:
            self.sharding.release()

    def full_weights(self, shards: Iterable[WeightShard]) -> Iterator[tuple[str, Tensor]]:
        """Gathers these weights one at a time, on every rank of this pipeline stage."""
        for shard in shards:
            tensor = local_tensor(shard.weight).to(self.runner.device)
            if self.sharding:
                tensor = _all_gather(tensor, self.mesh["shard"], 0, shard.weight.shape)
            if (dim := self.plan.split_dim(shard.name)) is not None:
                tensor = _all_gather(tensor, self.mesh["tensor"], dim, shard.shape)
            yield shard.name, tensor

    def is_saved_here(self, shard: WeightShard) -> bool:
        """A tied embedding is on the last pipeline stage too, and only the first saves it."""
        return self.ranks.pipeline_rank == 0 or not self._is_tied_embedding(shard.name)

    @property
    def _is_tied(self) -> bool:
        return structure.is_tied(structure.unwrap_peft(self.full_model))

    def _is_tied_embedding(self, name: str) -> bool:
        return structure.is_inside_module(name, "embed_tokens") and self._is_tied

    def _load(self, held: dict[str, Tensor]) -> dict[str, list[int]]:
        """Loads this rank's weights, sharding layer by layer. Returns all weights' checksums."""
        model, device = self.plan.model, self.runner.device
        ours = {weight for chunk in self.chunks.values() for weight in chunk.parameters()}
        for weight in (weight for weight in model.parameters() if weight not in ours):
            weight.requires_grad_(False)  # it stays on `meta`
        layers = structure.decoder_layers(self.plan.core, "")
        numbers = [
            n for chunk in self.plan.chunks_on(self.ranks.pipeline_rank).values() for n in chunk
        ]
        runs = {run[0]: run for run in getattr(self.runner.recompute, "runs", ())}
        followers = {layer for run in runs.values() for layer in run[1:]}
        units = [runs.get(layers[n], [layers[n]]) for n in numbers if layers[n] not in followers]
        sums = {}
        for name, weight, whole in deferred.incoming_weights(model, held, numbers, ours):
            sums[name] = checksums(whole := whole.to(device, weight.dtype))
            start = self._offsets(name, whole.shape)
            part = WeightShard(name, weight, whole.shape, tuple(start)).cut(whole)
            deferred.replace_weight(weight, part.clone(memory_format=torch.contiguous_format))
            while (
                self.sharding
                and units
                and not any(w.is_meta for m in units[0] for w in m.parameters())
            ):
                self.sharding.shard(units.pop(0))
        deferred.move_buffers(model, device)
        if self.sharding:
            for unit in units:
                self.sharding.shard(unit)
            for chunk in self.chunks.values():
                self.sharding.shard([chunk], is_root=True)
            if self._is_tied:  # FSDP replaced the weight only at this rank's end of the pipeline
                ends = [
                    self.plan.core.get_input_embeddings(),
                    self.plan.core.get_output_embeddings(),
                ]
                own = ends[0] if self.ranks.pipeline_rank == 0 else ends[1]
                ends[0].weight = ends[1].weight = own.weight
        facts = {f"the checksum of the weight {name}": digest(str(s)) for name, s in sums.items()}
        # Pipeline stages have no layer in common, so they compare samples of all the files.
        facts["a sample of the model's files"] = origin_of(model).base.files_digest
        self.ranks.check_agreement(facts)
        return {name: each for part in self.ranks.gather(sums) for name, each in part.items()}

    def _offsets(self, name: str, shape: torch.Size) -> list[int]:
        """Where this tensor-parallel rank's part of a weight starts, in each dimension."""
        offsets = [0] * len(shape)
        if (dim := self.plan.split_dim(name)) is not None:
            offsets[dim] = shard_range(shape[dim], self.ranks.tensor_rank, self.dims.tensor).start
        return offsets

    def _shard_of(self, name: str, weight: Tensor) -> WeightShard:
        shape = self.full_model.get_parameter(name).shape
        replica, shard_rank = divmod(self.ranks.data_rank, self.dims.data_shards)
        offsets = self._offsets(name, shape)
        offsets[0] += shard_range(len(weight), shard_rank, self.dims.data_shards).start
        is_copy = self.ranks.tensor_rank > 0 and self.plan.split_dim(name) is None
        is_copy |= replica > 0 or (self.ranks.pipeline_rank > 0 and self._is_tied_embedding(name))
        return WeightShard(name, weight, shape, tuple(offsets), not is_copy)


def _all_gather(part: Tensor, mesh: Any, dim: int, shape: torch.Size) -> Tensor:
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(part, mesh, [Shard(dim)], shape=shape, stride=stride).full_tensor()
