"""Finds the examples that form a tree of common prefixes, so that they can be computed together.

Two things make such trees. A template that rewrites earlier turns makes an example of each reply
in a conversation. And an agent's log often has a row for each reply, with the whole history.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from llm.data.batching.layout import common_prefix_length
from llm.data.examples import Example, Examples


class ExampleGroup(NamedTuple):
    """Examples that go into one micro-batch: a tree, a pack, or a single example."""

    split: Examples
    members: Sequence[int]
    # The tokens to compute, with a common prefix counted once.
    tokens: int
    # In a part of a tree that was split, how many of those the part before it computes too.
    repeated: int = 0

    @classmethod
    def of(cls, split: Examples, members: Sequence[int]) -> "ExampleGroup":
        """Examples that are not expected to have a prefix in common."""
        return cls(split, members, sum(int(split.lengths[member]) for member in members))

    def load(self) -> list[Example]:
        return list(map(self.split.example, self.members))


class Tree:
    """Examples in an order in which each has its longest common prefix with a neighbour."""

    def __init__(self, split: Examples, members: Sequence[int]) -> None:
        self.split, self.members = split, members
        self._lengths = [int(split.lengths[member]) for member in members]
        self.longest = max(self._lengths)
        sequences = (split.example(member).tokens for member in members) if members[1:] else ()
        self._common = [common_prefix_length(a, b) for a, b in itertools.pairwise(sequences)]

    def parts(self, limit: int) -> list[ExampleGroup]:
        """As few parts as fit within `limit` tokens each, or within the longest example's.

        Every part computes its own copy of the history before it. So the last part is filled
        first, which leaves the shortest histories to be computed again.
        """
        split, members, limit = self.split, self.members, max(limit, self.longest)
        parts, end, tokens = [], len(members), self._lengths[-1]
        for at in reversed(range(end - 1)):
            added = self._lengths[at] - self._common[at]
            if tokens + added > limit:
                parts.append(ExampleGroup(split, members[at + 1 : end], tokens, self._common[at]))
                end, tokens = at + 1, self._lengths[at]
            else:
                tokens += added
        return [ExampleGroup(split, members[:end], tokens), *reversed(parts)]


def split_tree(
    split: Examples, rows: Sequence[Sequence[int]], limit: int, room: int = 0
) -> list[ExampleGroup]:
    """Divides the examples of these rows into as few trees as fit within `limit` tokens each.

    A long example would fill the limit alone, and each reply would compute its history again. So
    the limit grows to twice the longest example, but not past `room`.
    """
    # Turn by turn, which is the order that a tree needs.
    tree = Tree(split, [m for turn in itertools.zip_longest(*rows) for m in turn if m is not None])
    return tree.parts(max(limit, min(2 * tree.longest, room)))


def find_continuations(split: Examples, firsts: NDArray[np.int64]) -> dict[int, int]:
    """Maps a row to the row that continues it by one reply. No row is in two such chains.

    `firsts` has each row's first example. A row that repeats another exactly is preferred.
    """
    following: dict[int, int] = {}
    # A truncated row may have lost the start that it had in common with the others.
    is_whole = ~split.column("cut")[firsts]
    for name in ("exact", "said"):
        own, before = (split.column(key)[firsts] * is_whole for key in (name, f"{name}_before"))
        own[list(following)], before[list(following.values())] = 0, 0
        waiting: dict[int, list[int]] = defaultdict(list)
        for row in np.flatnonzero(np.isin(before, own) & (before != 0))[::-1].tolist():
            waiting[int(before[row])].append(row)
        for row in np.flatnonzero(np.isin(own, before) & (own != 0)).tolist():
            if candidates := waiting[int(own[row])]:
                following[row] = candidates.pop()
    return following
