"""A process's position in the device mesh, and the small collective operations of a run."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from llm import __version__, atomic
from llm.arguments.parallel_dims import ParallelDims
from llm.errors import InputError, ScullerError
from llm.objectives.metrics import Metrics
from llm.outputs import Output
from llm.parallel.agreement import check_same, shared_arguments
from llm.parallel.watchdog import Watchdog

T = TypeVar("T")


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
        # The names that `total_by_name` has met so far, which are the same on every rank.
        self._names: list[str] = []

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank. It is pickled, so a step uses the methods below."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def gather_numbers(self, numbers: Sequence[float]) -> list[list[float]]:
        """Every rank's numbers, in one collective. All ranks must give equally many."""
        if self.size == 1 or not numbers:
            return [list(numbers)] * self.size
        return self._all_gather(torch.tensor(numbers, dtype=torch.float64)).tolist()

    def gather_json(self, value: Any) -> list[Any]:
        """Every rank's value, as JSON reads it back."""
        if self.size == 1:
            return [value]
        text = json.dumps(value).encode()
        padded = bytearray(text.ljust(self.largest(len(text))))
        rows = self._all_gather(torch.frombuffer(padded, dtype=torch.uint8))
        return [json.loads(row.tobytes()) for row in rows.numpy()]

    def largest(self, number: int) -> int:
        return int(max(each for (each,) in self.gather_numbers([number])))

    def of_data_ranks(self, gathered: list[T]) -> list[T]:
        """One value for each data-parallel rank: that of its last pipeline stage, with the loss."""
        dims = self.parallel_dims
        return gathered[-dims.data * dims.tensor :: dims.tensor]

    def total(self, numbers: Sequence[float]) -> list[float]:
        """Sums each number over the data-parallel ranks."""
        rows = self.of_data_ranks(self.gather_numbers(numbers))
        return [sum(column) for column in zip(*rows, strict=True)]

    def total_by_name(self, numbers: Mapping[str, float]) -> Metrics:
        """The same for named numbers, where a rank may lack some names."""
        new = [name for name in numbers if name not in self._names]
        if self.largest(len(new)):
            self._names += dict.fromkeys(name for each in self.gather_json(new) for name in each)
        # Each name has two numbers: its value, and 0 if it is absent, 1 for a float, 2 for an int.
        own = [numbers.get(name, 0) for name in self._names]
        own += [1 + isinstance(numbers[n], int) if n in numbers else 0 for n in self._names]
        total, count = Metrics(), len(self._names)
        for row in self.of_data_ranks(self.gather_numbers(own)):
            entries = zip(self._names, row[:count], row[count:], strict=True)
            total.add({name: int(x) if kind == 2 else x for name, x, kind in entries if kind})
        return total

    def check_agreement(self, facts: Mapping[str, Any]) -> None:
        """If a rank differs from the others in one of these named values, every rank raises."""
        if self.size > 1:
            check_same(self.gather_json(json.loads(json.dumps(facts, default=str))))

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
        """Rank 0 claims the output folder, if all ranks have the same arguments. Or all raise."""
        job = {"Sculler's version": __version__, "the command": output.command}
        self.check_agreement(job | shared_arguments(output.settings))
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

    def _all_gather(self, tensor: Tensor) -> Tensor:
        """[ranks, length] on the CPU. Over gloo, it does not make the host wait for the device."""
        if "cpu:" not in dist.get_backend_config():  # the user's own process group
            tensor = tensor.to(torch.accelerator.current_accelerator())
        Watchdog.collectives += 1
        gathered = tensor.new_empty(self.size, len(tensor))
        dist.all_gather(list(gathered), tensor)
        return gathered.cpu()
