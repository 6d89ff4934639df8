"""Each step's batch size and first sample, with Megatron's batch size ramp-up."""

import bisect

MAX_RAMP_STEPS = 10**6


class BatchRampup:
    """The batch grows from `start` by `step` to `full`, evenly over `samples`."""

    def __init__(self, full: int, start: int = 0, step: int = 1, samples: int = 0) -> None:
        self.full = full
        # The samples before each step of the ramp, and before the first after it.
        self._starts = [0]
        rises = (full - start) // step if samples else 0
        while rises and (consumed := self._starts[-1]) < samples:
            if self.steps > MAX_RAMP_STEPS:  # enough for the arguments' check to refuse it
                break
            self._starts.append(consumed + start + consumed * rises // samples * step)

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
