"""A process's position in the device mesh, and the small collective operations of a run."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from llm import atomic
from llm.arguments.parallel_dims import ParallelDims
from llm.errors import InputError, ScullerError
from llm.objectives.metrics import Metrics
from llm.outputs import Output

T = TypeVar("T")

_BUCKET_BYTES = 2**26


class Ranks:
    """Also works in a single process. Tensor-parallel ranks are adjacent, to share a node."""

    def __init__(self, parallel_dims: ParallelDims | None = None) -> None:
        joined = dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if joined else 0
        self.size = dist.get_world_size() if joined else 1
        self.parallel_dims = (
            parallel_dims
            if parallel_dims and parallel_dims.splits_model
            else ParallelDims(self.size)
        )
        # Tensor ranks compute one thing together, so they must draw the same random numbers.
        self.rng_rank, self.tensor_rank = divmod(self.rank, self.parallel_dims.tensor)
        self.pipeline_rank, self.data_rank = divmod(self.rng_rank, self.parallel_dims.data)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def gather_data_ranks(self, value: T) -> list[T]:
        """One value for each data-parallel rank: that of its last pipeline stage, with the loss."""
        dims = self.parallel_dims
        return self.gather(value)[-dims.data * dims.tensor :: dims.tensor]

    def total(self, numbers: Sequence[float]) -> list[float]:
        """Sums each number over the data-parallel ranks."""
        return [sum(column) for column in zip(*self.gather_data_ranks(numbers), strict=True)]

    def total_by_name(self, numbers: Mapping[str, float]) -> Metrics:
        """The same for named numbers, where a rank may lack some names."""
        return Metrics.combining(self.gather_data_ranks(dict(numbers)))

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0 alone. Every rank waits, and gets its result or its error."""
        outcome: Any = None
        if self.rank == 0:
            try:
                outcome = work()
            except (ScullerError, OSError) as error:
                outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    @contextmanager
    def shared_staging(self, staging: Callable[[], AbstractContextManager[Path]]) -> Iterator[Path]:
        """Rank 0 opens a staging folder for all ranks, and publishes it once all have written."""
        with ExitStack() as stack:
            folder = self.on_rank_zero(lambda: stack.enter_context(staging()))
            with atomic.explaining_write_errors(atomic.destination_of(folder)):
                yield folder
            self.gather(None)
            self.on_rank_zero(stack.close)

    @contextmanager
    def claim_output(self, output: Output, resumes: bool) -> Iterator[None]:
        """Rank 0 claims the output folder for all ranks. If that fails, every rank raises."""
        with ExitStack() as stack:
            self.on_rank_zero(lambda: stack.enter_context(output.claimed(resumes)))
            output.is_rerun = self.on_rank_zero(lambda: output.is_rerun)
            yield

    def check_shared_folder(self, folder: Path) -> None:
        """Checks that all ranks see the folder, since each reads and may write checkpoints."""
        if self.size == 1:
            return
        with self.shared_staging(lambda: atomic.staging(folder)) as probe:
            folder.mkdir(parents=True, exist_ok=True)  # NFS may remember it as missing
            if not all(seen := self.gather(probe.is_dir())):
                raise InputError(
                    f"Rank {seen.index(False)} does not see what rank 0 writes in {folder}. Put "
                    "output_dir on a file system that all nodes share."
                )

    def broadcast_from_rank_zero(self, tensors: Iterable[Tensor], device: torch.device) -> None:
        """Goes through the device, since a user's own process group may have no CPU backend."""
        if self.size == 1:
            return
        for tensor in tensors:
            dist.broadcast(sent := tensor.data.to(device), 0)
            tensor.data.copy_(sent)


def all_reduce_sum(group: Any, tensors: Sequence[Tensor], device: torch.device) -> None:
    """Sums each tensor over the group's ranks, in place, in fp32 and in buckets."""
    bucket: list[Tensor] = []
    filled = 0
    for tensor in tensors:
        bucket.append(tensor)
        filled += tensor.nbytes
        if filled >= _BUCKET_BYTES or tensor is tensors[-1]:
            flat = torch.cat([each.flatten() for each in bucket]).to(device, torch.float32)
            dist.all_reduce(flat, group=group)
            for each, part in zip(bucket, flat.split([t.numel() for t in bucket]), strict=True):
                each.copy_(part.view_as(each))
            bucket, filled = [], 0
