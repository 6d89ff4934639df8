"""Observers: statistics of a layer's input, gathered one example at a time."""

import torch
from torch import Tensor

# Short examples are joined up to this many tokens, since each update reads the whole sum.
_MIN_TOKENS = 512
_BLOCKS = 8
_MOMENTUM = 0.98


class ProductObserver:
    """The sum of `left' right` over tokens. Without `right`, it is the Gram matrix of `left`."""

    def __init__(self) -> None:
        self._sum: Tensor | None = None
        self._waiting: list[tuple[Tensor, ...]] = []
        self._is_gram, self.tokens = False, 0

    def add(self, *sides: Tensor) -> None:
        self.tokens += len(sides[0])
        self._waiting.append(sides)
        if sum(len(each[0]) for each in self._waiting) >= _MIN_TOKENS:
            self._flush()

    def total(self) -> Tensor | None:
        """None if no token came."""
        self._flush()
        if self._sum is not None and self._is_gram:
            self._sum = self._sum.triu_().add_(self._sum.triu(1).T)
        return self._sum

    def _flush(self) -> None:
        if not self._waiting:
            return
        sides = [torch.cat(s) if len(s) > 1 else s[0] for s in zip(*self._waiting, strict=True)]
        self._waiting, self._is_gram = [], len(sides) == 1
        left, right = sides[0], sides[-1]
        if self._sum is None:
            self._sum = left.new_zeros(left.shape[1], right.shape[1])
        if not self._is_gram:
            self._sum.addmm_(left.T, right)
            return
        # It is symmetric, so the blocks on and above the diagonal are enough.
        size = max(left.shape[1] // _BLOCKS, 128)
        for at in range(0, left.shape[1], size):
            self._sum[at : at + size, at:].addmm_(left[:, at : at + size].T, left[:, at:])


class PeakObserver:
    """Each example's largest magnitude."""

    def __init__(self) -> None:
        self._each: list[Tensor] = []

    def add(self, x: Tensor) -> None:
        self._each.append(x.detach().abs().amax().float())

    def total(self, scales_cover_max: bool) -> Tensor | None:
        if not self._each:
            return None
        return (
            torch.stack(self._each).amax() if scales_cover_max else torch.stack(self._each).mean()
        )


class CentreObserver:
    """Each channel's centre, as a moving average over batches."""

    def __init__(self, by_mean: bool) -> None:
        self.by_mean, self._batches = by_mean, 0
        self.centre: Tensor | None = None
        self._examples: list[tuple[Tensor, Tensor, Tensor, int]] = []

    def add(self, x: Tensor) -> None:
        self._examples.append((x.sum(0), x.amin(0), x.amax(0), len(x)))

    def end_batch(self) -> None:
        if not self._examples:
            return
        sums, lows, highs, counts = zip(*self._examples, strict=True)
        self._examples, self._batches = [], self._batches + 1
        if self.by_mean:
            new = torch.stack(sums).sum(0) / sum(counts)
            share = (1 - _MOMENTUM) / (1 - _MOMENTUM**self._batches)  # corrects the start's bias
        else:
            new, share = (torch.stack(lows).amin(0) + torch.stack(highs).amax(0)) / 2, 0.5
        self.centre = new if self.centre is None else self.centre.lerp(new, share)


class MagnitudeObserver:
    """Each channel's largest and mean magnitude; if asked, a sample and the Gram matrix."""

    def __init__(self, sample_size: int, pools_batches: bool, has_gram: bool) -> None:
        self.sample_size, self.pools_batches, self.has_gram = sample_size, pools_batches, has_gram
        self.tokens, self.gram = 0, ProductObserver()
        self._samples: list[Tensor] = []
        self._is_stale = False

    def add(self, x: Tensor) -> None:
        magnitudes = x.abs()
        largest, total = magnitudes.amax(0), magnitudes.sum(0)
        self.largest: Tensor = torch.maximum(self.largest, largest) if self.tokens else largest
        self._total: Tensor = self._total + total if self.tokens else total
        self.tokens += len(x)
        if self.has_gram:
            self.gram.add(x)
        if self.sample_size:
            self._samples = [] if self._is_stale else self._samples
            self._samples.append(_spread(x, self.sample_size).cpu())
            self._is_stale = False

    def end_batch(self) -> None:
        self._is_stale = not self.pools_batches

    @property
    def mean(self) -> Tensor:
        return self._total / self.tokens

    @property
    def sample(self) -> Tensor:
        return _spread(torch.cat(self._samples), self.sample_size).to(self.largest.device)


def _spread(x: Tensor, most: int) -> Tensor:
    return x[:: -(-len(x) // most)].clone()
