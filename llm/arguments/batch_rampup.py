"""Each step's batch size and first sample, with Megatron's batch size ramp-up."""

import bisect
import itertools
import re
from collections.abc import Sequence
from typing import Self

from llm.arguments.limits import MAX_BATCH, LimitError

MAX_RAMP_STEPS = 10**6
_COUNT = r"(\d{1,15}(?:\.\d{1,15})?)([KMBT]?)"


def read_batch_schedule(text: str) -> list[tuple[int, int]]:
    """Reads Megatron's `0:16 2.4B:320` into (tokens so far, batch size) pairs."""
    pairs = []
    for entry in text.upper().replace(",", " ").split():
        if not (found := re.fullmatch(f"{_COUNT}:{_COUNT}", entry)):
            raise LimitError("must be pairs of TOKENS:BATCH_SIZE, such as 0:16 2.4B:320")
        tokens, size = (
            int(float(number) * 1000 ** " KMBT".index(unit or " "))
            for number, unit in (found.group(1, 2), found.group(3, 4))
        )
        pairs.append((tokens, size))
    starts = [tokens for tokens, _ in pairs]
    if starts[:1] != [0] or starts != sorted(set(starts)):
        raise LimitError("must start at 0 tokens, and go on with rising numbers of tokens")
    if not all(1 <= size <= MAX_BATCH for _, size in pairs):
        raise LimitError(f"must have batch sizes from 1 to {MAX_BATCH:,}")
    return pairs


class BatchRampup:
    """The batch grows from `start` by `step` to `full`, evenly over `samples`."""

    def __init__(self, full: int, start: int = 0, step: int = 1, samples: int = 0) -> None:
        self.full = full
        # The samples before each step of the ramp, and before the first after it.
        self._starts = [0]
        rises = (full - start) // step if samples else 0
        # One step past the limit is enough for the arguments' check to refuse the ramp.
        while rises and (consumed := self._starts[-1]) < samples and self.steps <= MAX_RAMP_STEPS:
            self._starts.append(consumed + start + consumed * rises // samples * step)

    @classmethod
    def stepwise(cls, schedule: Sequence[tuple[int, int]]) -> Self:
        """From (samples so far, batch size) pairs. Each size holds until the next pair."""
        self = cls(schedule[-1][1])
        for (_, size), (end, _) in itertools.pairwise(schedule):
            while self._starts[-1] < end and self.steps <= MAX_RAMP_STEPS:
                self._starts.append(self._starts[-1] + size)
        return self

    @property
    def steps(self) -> int:
        """The number of steps whose batch is not yet at its full size."""
        return len(self._starts) - 1

    def consumed(self, steps: int) -> int:
        """The number of samples in the first `steps` steps."""
        return self._starts[min(steps, self.steps)] + max(steps - self.steps, 0) * self.full

    def samples(self, step: int) -> range:
        """The indices of the samples in one step. Steps count from 0."""
        return range(self.consumed(step), self.consumed(step + 1))

    def steps_within(self, samples: int) -> int:
        in_ramp = bisect.bisect_right(self._starts, samples) - 1
        return in_ramp + max(samples - self._starts[-1], 0) // self.full
