"""Deals a split out into optimizer steps, ranks and micro-batches."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from llm.data.batches import Collator, Step
from llm.data.examples import Examples
from llm.data.packing import pack


class Steps:
    """A split as a sequence of steps.

    Which examples are in a step depends on the seed, the step's number and the global batch size
    alone. So a resume needs only that number, and may divide the step differently.
    """

    def __init__(
        self,
        examples: Examples,
        collator: Collator,
        batch_size: int,
        accumulation: int = 1,
        seed: int | None = None,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self.dataset, self.collator = examples, collator
        self.batch_size, self.seed = batch_size, seed
        self.rank, self.world_size = rank, world_size
        self.global_batch = batch_size * accumulation * world_size
        args = examples.args
        self.packs = pack(examples.lengths, args.max_length) if args.zero_padding else None
        self.units = len(examples if self.packs is None else self.packs)
        self._shuffled: tuple[int, NDArray[np.int64]] | None = None

    def __len__(self) -> int:
        """The steps in an epoch. The last takes what is left."""
        return math.ceil(self.units / self.global_batch)

    def __iter__(self) -> Iterator[Step]:
        return (self.step(number) for number in range(len(self)))

    def step(self, number: int) -> Step:
        """This rank's part of a step, which is counted from the start of the first epoch."""
        epoch, index = divmod(number, len(self))
        chosen = self._order(epoch)[index * self.global_batch : (index + 1) * self.global_batch]
        units = [
            [self.dataset.example(member) for member in self._members(unit)]
            for unit in chosen[self.rank :: self.world_size].tolist()
        ]
        starts = range(0, len(units), self.batch_size)
        return self.collator([units[start : start + self.batch_size] for start in starts])

    def _members(self, unit: int) -> Sequence[int]:
        return [unit] if self.packs is None else self.packs[unit]

    def _order(self, epoch: int) -> NDArray[np.int64]:
        if self._shuffled is None or self._shuffled[0] != epoch:
            order = np.arange(self.units)
            if self.seed is not None:
                # RandomState's stream is frozen, so a run resumes alike under any numpy.
                np.random.RandomState([self.seed, epoch]).shuffle(order)
            self._shuffled = (epoch, order)
        return self._shuffled[1]
