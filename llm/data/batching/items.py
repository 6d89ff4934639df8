"""What a batch size counts, and the order in which an epoch takes it."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from llm.data.batching.packing import pack
from llm.data.batching.trees import ExampleGroup, find_continuations, split_tree
from llm.data.examples import Examples
from llm.stored import digest


class BatchItems:
    """A split's rows, or its packs. All examples of a conversation are one row.

    The items and their order depend on the data, the seed and `global_batch` alone. Without a
    `seed`, the order is that of the data.
    """

    def __init__(self, examples: Examples, seed: int | None, global_batch: int = 1) -> None:
        self.examples, self.seed, self.global_batch = examples, seed, global_batch
        # Where each row's examples start, and where the last row's end.
        self._starts = np.append(np.flatnonzero(~examples.column("is_later_turn")), len(examples))
        self._following: dict[int, int] = {}
        if examples.args.group_continued_rows and not examples.args.zero_padding:
            self._following = find_continuations(examples, self._starts[:-1])
        self.has_trees = len(self._starts) <= len(examples) or bool(self._following)
        self._shuffled: tuple[int, NDArray[np.int64]] | None = None

    @functools.cached_property
    def packs(self) -> list[ExampleGroup] | None:
        examples, capacity = self.examples, self.examples.args.max_length
        if not examples.args.zero_padding:
            return None
        rows = map(self._row, range(len(self._starts) - 1))
        return _packed([t for row in rows for t in split_tree(examples, [row], capacity)], capacity)

    def __len__(self) -> int:
        return len(self._starts) - 1 if self.packs is None else len(self.packs)

    def members(self, item: int) -> Sequence[int]:
        return self._row(item) if self.packs is None else self.packs[item].members

    def order(self, epoch: int) -> NDArray[np.int64]:
        if self._shuffled is None or self._shuffled[0] != epoch:
            order = np.arange(len(self))
            if self.seed is not None:
                # RandomState's stream is frozen, so a run resumes alike under any numpy.
                np.random.RandomState([self.seed, epoch]).shuffle(order)
                if self._following:
                    order = np.fromiter(self._with_chains_together(order), np.int64)
            self._shuffled = (epoch, order)
        return self._shuffled[1]

    def groups(
        self, items: Sequence[int], tree_limit: int | None, tree_room: int = 0
    ) -> list[ExampleGroup]:
        """The examples of a step's items, grouped as they should be computed.

        `split_tree` explains the two sizes. A `tree_limit` of None means that no prefix is shared.
        """
        examples = self.examples
        if self.has_trees and tree_limit is None:
            singles = [ExampleGroup.of(examples, [m]) for i in items for m in self.members(i)]
            return singles if self.packs is None else _packed(singles, examples.args.max_length)
        if self.packs is not None:
            return [self.packs[item] for item in items]
        chains: list[list[Sequence[int]]] = []
        for before, item in zip([-1, *items], items, strict=False):
            if self._following.get(before) != item:
                chains.append([])
            chains[-1].append(self._row(item))
        return [
            tree
            for rows in chains
            for tree in split_tree(examples, rows, tree_limit or 0, tree_room)
        ]

    def fingerprint(self) -> str:
        """Changes with the tokens, and with which examples are kept in one step."""
        tokens = self.examples.fingerprint()
        if not self.has_trees:
            return tokens
        return digest(str([tokens, self._starts.tolist(), self._following]))

    def describe(self) -> str:
        if not self.packs:
            return "rows" if self.has_trees else "examples"
        size = self.examples.args.max_length
        filled = sum(min(each.tokens, size) for each in self.packs)
        return f"packs, {filled / (len(self.packs) * size):.1%} full"

    def _row(self, number: int) -> range:
        return range(self._starts[number], self._starts[number + 1])

    def _with_chains_together(self, order: NDArray[np.int64]) -> Iterator[int]:
        """Moves each row behind the one that it continues.

        A chain is cut into runs that fill one step at most, and the runs stay shuffled. Longer runs
        would save nothing, and would train on one conversation for several steps in a row.
        """
        runs: dict[int, list[int]] = {}
        for first in self._following.keys() - self._following.values():
            chain = [first]
            while chain[-1] in self._following:
                chain.append(self._following[chain[-1]])
            runs |= {row: [] for row in chain}
            size = self.global_batch
            runs |= {chain[at]: chain[at : at + size] for at in range(0, len(chain), size)}
        for row in order.tolist():
            yield from runs.get(row, [row])


def _packed(groups: Sequence[ExampleGroup], capacity: int) -> list[ExampleGroup]:
    sizes = np.array([group.tokens for group in groups], np.int64)
    return [
        ExampleGroup(
            groups[0].split,
            [member for number in numbers for member in groups[number].members],
            int(sizes[numbers].sum()),
        )
        for numbers in pack(sizes, capacity)
    ]
