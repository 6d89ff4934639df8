"""Divides a split into optimizer steps, and a step among ranks and micro-batches."""

import abc
import heapq
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from llm.data.batching.batches import Collator, Step
from llm.data.batching.items import BatchItems
from llm.data.batching.trees import ExampleGroup, Tree
from llm.data.examples import Examples
from llm.data.stream import Stream, changed_data_error

logger = logging.getLogger(__name__)

# Splitting trees to fit is reported if it multiplies a step's tokens by more than this.
_MAX_QUIET_RATIO = 1.1
# Spreading trees over ranks computes histories again, so it must cut the slowest rank's tokens to
# this share. So many sizes of parts are tried.
_MAX_SPREAD_SHARE, _SPREAD_TRIES = 0.9, 16


@dataclass(frozen=True)
class MicroBatcher:
    """Makes this rank's part of a step from the step's rows or packs."""

    collator: Collator
    batch_size: int
    accumulation: int = 1
    rank: int = 0
    world_size: int = 1
    # Flat micro-batches are merged as long as each stays within this many tokens.
    token_budget: int = 0
    # The tree of a long example may outgrow `tree_limit` up to this many tokens. Memory has room.
    tree_room: int = 0

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.accumulation * self.world_size

    @property
    def tree_limit(self) -> int | None:
        """The most tokens that a tree may put into a micro-batch. None if no prefix is shared."""
        collator = self.collator
        if not (collator.flat and collator.share) or collator.args.pad_to_max_length:
            return None
        return max(self.token_budget, self.batch_size * collator.args.max_length)

    def groups(self, items: BatchItems, chosen: Sequence[int]) -> list[ExampleGroup]:
        return items.groups(chosen, self.tree_limit, self.tree_room)

    def divide(self, groups: Sequence[ExampleGroup]) -> list[Sequence[ExampleGroup]]:
        """This rank's share of a step's groups, by micro-batch."""
        is_packed = self.collator.args.zero_padding
        has_trees = not is_packed and any(len(group.members) > 1 for group in groups)
        if has_trees and self.world_size > 1:
            groups = _spread(groups, self.world_size)
        sizes = [group.tokens for group in groups]
        return self.micro_batches(groups, sizes, self.tree_limit if has_trees else None)

    def step(self, groups: Sequence[ExampleGroup]) -> Step:
        """This rank's part of the step that has these groups."""
        ours = self.divide(groups)
        if self.collator.args.zero_padding:
            return Step.of(self.collator, [[group.load() for group in each] for each in ours])
        # One by one, so that a tree can still be split if it runs out of memory.
        singles = [[[example] for group in each for example in group.load()] for each in ours]
        return Step.of(self.collator, singles)

    def micro_batches(
        self, items: Sequence[Any], lengths: Sequence[int], limit: int | None = None
    ) -> list[Sequence[Any]]:
        """Ranks get about equal tokens. So do flat micro-batches, whatever their count of rows.

        With `limit`, no flat micro-batch of several items has more tokens than that.
        """
        may_vary_size = self.collator.flat and not self.collator.args.pad_to_max_length
        max_size = None if may_vary_size else math.ceil(len(items) / self.world_size)
        ours = _balanced_groups(range(len(items)), lengths, self.world_size, max_size)[self.rank]
        if may_vary_size:
            # Examples past max_length take the room of several, so that they do not pile up.
            filled = max(len(items), sum(lengths) / self.collator.args.max_length)
            count = math.ceil(filled / (self.batch_size * self.world_size))
            groups = self._merged(ours, lengths, count) or _balanced_groups(
                ours, lengths, count, None
            )
            while limit and _largest_load(groups, lengths) > limit:
                groups = _balanced_groups(ours, lengths, len(groups) + 1, None)
        else:
            groups = [
                ours[at : at + self.batch_size] for at in range(0, len(ours), self.batch_size)
            ]
        return [[items[number] for number in group] for group in groups if group]

    def _merged(self, numbers: list[int], lengths: Sequence[int], count: int) -> list[list[int]]:
        """The fewest groups within the budget, if they are fewer than `count`."""
        if not (self.token_budget and numbers):
            return []
        # An example that is longer than the budget has a micro-batch of its own anyway.
        total = sum(min(lengths[number], self.token_budget) for number in numbers)
        for fewer in range(math.ceil(total / self.token_budget), count):
            groups = _balanced_groups(numbers, lengths, fewer, None)
            if _largest_load(groups, lengths) <= self.token_budget:
                return groups
        return []


def _spread(groups: Sequence[ExampleGroup], ranks: int) -> Sequence[ExampleGroup]:
    """Splits the trees that are larger than a rank's share, if that lets the step end sooner."""
    share = sum(group.tokens for group in groups) // ranks
    trees = {n: Tree(g.split, g.members) for n, g in enumerate(groups) if g.tokens > share}
    if not trees:
        return groups

    def within(limit: int) -> list[ExampleGroup]:
        each = (trees[n].parts(limit) if n in trees else [g] for n, g in enumerate(groups))
        return [part for parts in each for part in parts]

    def slowest(parts: Sequence[ExampleGroup]) -> int:
        sizes = [part.tokens for part in parts]
        by_rank = _balanced_groups(range(len(parts)), sizes, ranks, None)
        return max(sum(sizes[number] for number in numbers) for numbers in by_rank)

    least = max(share, *(tree.longest for tree in trees.values()))
    most = max(group.tokens for group in groups)
    limits = range(least, most, (most - least) // _SPREAD_TRIES + 1)
    best = min(map(within, reversed(limits)), key=slowest, default=groups)
    return best if slowest(best) <= _MAX_SPREAD_SHARE * slowest(groups) else groups


def _largest_load(groups: Sequence[Sequence[int]], lengths: Sequence[int]) -> int:
    """The most tokens in a group that could be split."""
    return max((sum(lengths[n] for n in group) for group in groups if group[1:]), default=0)


def _balanced_groups(
    numbers: Sequence[int], lengths: Sequence[int], count: int, max_size: int | None
) -> list[list[int]]:
    """Longest first, each joins the group with the fewest tokens that is below `max_size`."""
    groups: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, group) for group in range(count)]
    for number in sorted(numbers, key=lengths.__getitem__, reverse=True):
        load, group = heapq.heappop(loads)
        groups[group].append(number)
        if len(groups[group]) != max_size:
            heapq.heappush(loads, (load + lengths[number], group))
    return list(map(sorted, groups))


class StepSource(abc.ABC):
    """Where the training loop gets the micro-batches of each optimizer step from."""

    batcher: MicroBatcher
    tree_room = 0
    # Whether to warn, once, of trees that cost much more because they are split.
    _warns_of_splits = False

    @abc.abstractmethod
    def __len__(self) -> int:
        """The number of steps in an epoch."""

    @abc.abstractmethod
    def step(self, number: int) -> Step:
        """This rank's part of a step. Steps are asked for in order, from 0 across all epochs."""

    @abc.abstractmethod
    def describe(self) -> str:
        """What one step holds, such as "8 examples"."""

    def __iter__(self) -> Iterator[Step]:
        self.load_state_dict(None)
        return map(self.step, range(len(self)))

    def set_token_budget(self, tokens: int) -> None:
        """From now on, micro-batches are merged up to this many tokens. 0 merges none."""
        self.batcher = replace(self.batcher, token_budget=tokens)

    def set_tree_room(self, tokens: int) -> None:
        """Sets `MicroBatcher.tree_room` for training, and warns if trees still do not fit."""
        self.batcher, self.tree_room = replace(self.batcher, tree_room=tokens), tokens
        self._warns_of_splits = self.batcher.rank == 0

    def _step_of(self, groups: Sequence[ExampleGroup]) -> Step:
        step = self.batcher.step(groups)
        if self._warns_of_splits and not self.batcher.collator.args.zero_padding:
            shared = step.shared_prefix[0].length if step.shared_prefix else 0
            once = sum(group.tokens - group.repeated for group in groups)
            ratio = 1 + sum(max(group.repeated - shared, 0) for group in groups) / once
            if ratio > _MAX_QUIET_RATIO:
                self._warns_of_splits = False
                logger.warning(
                    f"A step computes {ratio:.1f} times its distinct tokens, because long "
                    "conversations are split among micro-batches of up to "
                    f"{max(group.tokens for group in groups):,} tokens. If memory allows, raise "
                    "micro_batch_tokens above that, or the batch size."
                )
        return step

    def state_dict(self) -> dict[str, Any] | None:
        """The position in the data, as JSON. None if the step's number alone says it."""
        return None

    def load_state_dict(self, state: dict[str, Any] | None) -> None:  # noqa: B027
        """Goes to a position that `state_dict` gave, or with None to the start."""


class EpochSteps(StepSource):
    """A split as a sequence of steps.

    Which examples are in a step depends on the seed, the step's number and the global batch size
    alone. So a resume needs only that number, and may divide the step differently.
    """

    def __init__(self, examples: Examples, batcher: MicroBatcher, seed: int | None = None) -> None:
        self.dataset, self.batcher = examples, batcher
        self.items = BatchItems(examples, seed, batcher.global_batch)

    def __len__(self) -> int:
        """The steps in an epoch. The last takes what is left."""
        return math.ceil(len(self.items) / self.batcher.global_batch)

    def chosen(self, number: int) -> list[int]:
        """The items of a step, for all ranks. Steps count from the first epoch's start."""
        (epoch, index), size = divmod(number, len(self)), self.batcher.global_batch
        return self.items.order(epoch)[index * size :][:size].tolist()

    def groups(self, number: int) -> list[ExampleGroup]:
        return self.batcher.groups(self.items, self.chosen(number))

    def step(self, number: int) -> Step:
        return self._step_of(self.groups(number))

    def describe(self) -> str:
        return f"{self.batcher.global_batch} {self.items.describe()}"


class StreamSteps(StepSource):
    """A stream's steps, which can only be taken in order. The whole run counts as one epoch."""

    def __init__(
        self,
        stream: Stream,
        batcher: MicroBatcher,
        seed: int,
        count: int,
        check: Callable[[Any], Any],
    ) -> None:
        self.dataset, self.batcher, self.seed = stream, batcher, seed
        self._count = count
        # Called with each window's examples. They raise if the run cannot use them.
        self.checks = [check]
        self.load_state_dict(None)

    def __len__(self) -> int:
        return self._count

    def state_dict(self) -> dict[str, Any] | None:
        return self._position

    def load_state_dict(self, position: dict[str, Any] | None) -> None:
        """Only the window that the position lies in is tokenized again."""
        self._position, self._used = position, 0
        self.dataset.seek(position["cursors"] if position else ())
        self._items = BatchItems(Examples(self.dataset.args, []), self.seed)
        self._start: dict[str, Any] = {"window": position["window"] - 1 if position else -1}
        if position:
            self._next_window()
            self._used = position["used"]
            if self._start["fingerprint"] != position["fingerprint"]:
                raise changed_data_error(
                    "the tokens where the run stopped (their text, template or lengths)"
                )

    def step(self, number: int) -> Step:
        groups: list[ExampleGroup] = []
        missing = self.batcher.global_batch
        while missing:
            if self._used == len(self._items):
                self._next_window()
            chosen = self._items.order(self._start["window"])[self._used :][:missing]
            groups += self.batcher.groups(self._items, chosen.tolist())
            self._used, missing = self._used + len(chosen), missing - len(chosen)
        # Set last, so that a bad row leaves the position at the last whole step.
        self._position = self._start | {"used": self._used}
        return self._step_of(groups)

    def describe(self) -> str:
        items = "packs" if self.dataset.args.zero_padding else "rows"
        return f"{self.batcher.global_batch} streamed {items}"

    def _next_window(self) -> None:
        start = {"window": self._start["window"] + 1, "cursors": self.dataset.cursors()}
        examples = self.dataset.window()
        for check in self.checks:
            check(examples)
        self._items, self._used = BatchItems(examples, self.seed, self.batcher.global_batch), 0
        self._start = start | {"fingerprint": self._items.fingerprint()}
