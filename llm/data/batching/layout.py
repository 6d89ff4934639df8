"""A batch is one flat run of tokens, cut into segments, and a segment may have a parent.

A token attends to its ancestors and to the earlier tokens of its own segment. Examples that start
alike share an ancestor, so their common tokens are computed once. The tokens that all
micro-batches of a step start with are the step's shared prefix. It is computed once for the step,
and every segment attends to it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

# A shared segment costs further attention calls.
_MIN_SHARED_LENGTH = 8
MIN_SAVED_TOKENS = 32
# Up to this many times a batch's keys may be kept as copies for the backward pass.
_MAX_KEPT_COPIES = 2


@dataclass(frozen=True)
class Segment:
    start: int
    length: int
    # The indices of the segments whose tokens come before this one's, oldest first.
    ancestors: tuple[int, ...] = ()


@dataclass
class SharedPrefix:
    """Tokens that several batches continue from, computed in a forward pass of their own."""

    length: int
    # Each layer's state after the last of these tokens: keys and values, or a recurrent state.
    states: dict[Any, Any] = field(default_factory=dict, repr=False)


@dataclass
class Layout:
    """Which tokens of a flat batch attend to which."""

    segments: list[Segment] = field(default_factory=list)
    shared_prefix: SharedPrefix | None = None
    # The number of virtual tokens under prefix tuning. They come before everything else.
    prefix: int = 0
    # Where an attention kernel keeps what it derives from the segments, for all layers to use.
    kernel_cache: dict[Any, Any] = field(default_factory=dict, compare=False, repr=False)

    @property
    def length(self) -> int:
        return self.segments[-1].start + self.segments[-1].length if self.segments else 0

    @property
    def past(self) -> int:
        """The number of tokens before this batch, which every segment attends to."""
        return self.prefix + (self.shared_prefix.length if self.shared_prefix else 0)

    def seen_lengths(self) -> list[int]:
        """For each segment, the number of tokens that its last token attends to."""
        lengths: list[int] = []
        for segment in self.segments:
            before = lengths[segment.ancestors[-1]] if segment.ancestors else self.past
            lengths.append(before + segment.length)
        return lengths

    def may_keep_copies(self) -> bool:
        """Whether each segment can have its own copy of the keys that it attends to.

        In a deep tree, those copies grow with the square of the tree's size.
        """
        return sum(self.seen_lengths()) <= _MAX_KEPT_COPIES * (self.past + self.length)

    def add(self, length: int, ancestors: tuple[int, ...] = ()) -> tuple[int, ...]:
        """Appends a segment. Returns its lineage: its ancestors, then itself."""
        self.segments.append(Segment(self.length, length, ancestors))
        return (*ancestors, len(self.segments) - 1)

    def places(self, lineage: Sequence[int]) -> NDArray[np.int64]:
        """The indices of these segments' tokens in the flat batch."""
        segments = [self.segments[index] for index in lineage]
        return np.concatenate([np.arange(s.start, s.start + s.length) for s in segments])


def build_layout(
    rows: Sequence[NDArray[np.int32]], share: bool, min_saved: int = MIN_SAVED_TOKENS
) -> tuple[Layout, list[NDArray[np.int64]]]:
    """Returns the layout of these rows, and the indices of each row's tokens in the flat batch.

    With `share`, the tokens that several rows start with are stored once, if that saves
    `min_saved` tokens.
    """
    layout = Layout()
    if not (share and rows):
        return layout, [layout.places(layout.add(len(row))) for row in rows]

    # Sorted, the rows with any one prefix are neighbours.
    order = sorted(range(len(rows)), key=lambda index: rows[index].tobytes())
    common = [common_prefix_length(rows[a], rows[b]) for a, b in pairwise(order)]
    places = {}
    # Each group is a range of `order`, whose first `done` tokens lie in `lineage`.
    groups: list[tuple[int, int, int, tuple[int, ...]]] = [(0, len(rows), 0, ())]
    while groups:
        first, end, done, lineage = groups.pop()
        if end - first == 1:
            rest = len(rows[order[first]]) - done
            places[order[first]] = layout.places(layout.add(rest, lineage) if rest else lineage)
            continue
        depth = min(common[first : end - 1])
        length = depth - done
        if length >= _MIN_SHARED_LENGTH and length * (end - first - 1) >= min_saved:
            done, lineage = depth, layout.add(length, lineage)
        cuts = [first, *(i + 1 for i in range(first, end - 1) if common[i] == depth), end]
        # The branch with the most rows comes next, so that a conversation's history is one run.
        branches = sorted(pairwise(cuts), key=lambda branch: branch[0] - branch[1])
        groups += [(a, b, done, lineage) for a, b in reversed(branches)]
    return layout, [places[index] for index in range(len(rows))]


def common_prefix_length(a: NDArray[np.int32], b: NDArray[np.int32]) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length
