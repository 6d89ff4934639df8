"""Builds the tensors of a micro-batch, flat or padded."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from llm.arguments import DataArgument
from llm.data.batching.layout import (
    MIN_SAVED_TOKENS,
    Layout,
    SharedPrefix,
    build_layout,
    common_prefix_length,
)
from llm.data.examples import Example

# A step's shared prefix costs a forward pass of its own, which reads every weight.
_MIN_TOKENS_SAVED = 256
# The loss over distinct targets has no fused kernel, so it pays only above this many repeats.
_MIN_REPEATS = 1.4
_INPUTS = ("input_ids", "position_ids", "use_counts")

# What a batch size counts: a pack, or a single example.
BatchItem = Sequence[Example]
# The members of each micro-batch.
Groups = Sequence[Sequence[Any]]


@dataclass
class Batch:
    """A micro-batch. A flat one has one row and a layout; a padded one, a row for each example."""

    # [rows, length], as are the next two.
    input_ids: Tensor
    position_ids: Tensor
    # How many examples use each token: 0 for padding, and more than 1 for a shared token.
    use_counts: Tensor
    # [targets]: the flattened indices whose logits the loss reads, and the tokens they predict.
    logit_indices: Tensor
    targets: Tensor
    layout: Layout | None
    examples: int
    # The examples' total length, with a shared token counted once for each example.
    tokens: int
    # The examples themselves, unless they are samples of a corpus.
    members: Sequence[Example] = ()
    # How many of the targets belong to each sequence, in order. A pair is two sequences.
    target_counts: Sequence[int] = ()
    # If shared tokens repeat many targets, [3, distinct targets]: each distinct pair of a logit
    # index and a target, and how often it occurs.
    distinct_targets: Tensor | None = None

    @classmethod
    def from_rows(
        cls,
        rows: Sequence[NDArray[Any]],
        flat: bool,
        virtual_tokens: int = 0,
        *,
        share: bool = False,
        min_saved: int = MIN_SAVED_TOKENS,
        shared_prefix: SharedPrefix | None = None,
        width: int = 0,
        positions: Sequence[NDArray[Any]] = (),
    ) -> tuple[Self, list[NDArray[np.int64]]]:
        """A batch without targets, and the flattened indices of each row's tokens in it.

        A flat batch leaves out the tokens of `shared_prefix`, which every row starts with, and
        with `share` it stores other common prefixes once. A padded batch is `width` wide, or as
        wide as its longest row. `positions` replaces the usual 0, 1, 2, ... of each row. Position
        ids start after the `virtual_tokens` of prefix tuning.
        """
        total, skipped = sum(map(len, rows)), shared_prefix.length if shared_prefix else 0
        rows, layout = [row[skipped:] for row in rows], None
        if flat:
            layout, indices = build_layout(rows, share, min_saved)
            layout.shared_prefix, layout.prefix = shared_prefix, virtual_tokens
            shape = (1, layout.length)
        else:
            shape = (len(rows), width or max(map(len, rows)))
            indices = [number * shape[1] + np.arange(len(row)) for number, row in enumerate(rows)]
        inputs = np.zeros((3, shape[0] * shape[1]), np.int64)
        for number, (row, where) in enumerate(zip(rows, indices, strict=True)):
            own_positions = positions[number] if positions else np.arange(len(row))
            inputs[:2, where] = row, virtual_tokens + skipped + own_positions
            inputs[2, where] += 1
        input_ids, position_ids, use_counts = torch.from_numpy(inputs).view(3, *shape)
        none = torch.empty(0, dtype=torch.long)
        return cls(
            input_ids, position_ids, use_counts, none, none, layout, len(rows), total
        ), indices

    @classmethod
    def filler(cls, flat: bool) -> Self:
        """A batch without a loss, for a rank that must run as many passes as the others."""
        batch, _ = cls.from_rows([np.zeros(2, np.int32)], flat)
        return dataclasses.replace(batch, examples=0, tokens=0)

    def to(self, device: torch.device) -> Self:
        # A copy from pageable memory need not block on CUDA; elsewhere that is not safe.
        moved = {
            name: getattr(self, name).to(device, non_blocking=device.type == "cuda")
            for name in (*_INPUTS, "logit_indices", "targets", "distinct_targets")
            if getattr(self, name) is not None
        }
        return dataclasses.replace(self, **moved)

    def filled(self, multiple: int, max_segment: int | None = None) -> Self:
        """Pads a flat batch to a multiple of this length, with segments that no token sees."""
        if not (self.layout and (missing := -self.layout.length % multiple)):
            return self
        layout = dataclasses.replace(self.layout, segments=[*self.layout.segments], kernel_cache={})
        for start in range(0, missing, size := max_segment or missing):
            layout.add(min(missing - start, size))
        longer: Any = {name: F.pad(getattr(self, name), (0, missing)) for name in _INPUTS}
        return dataclasses.replace(self, layout=layout, **longer)


@dataclass
class Step:
    """One process's micro-batches in an optimizer step."""

    batches: list[Batch]
    # The prefix that they all continue from, if any, and the batch that computes it.
    shared_prefix: tuple[SharedPrefix, Batch] | None = None
    # Builds the same step in smaller micro-batches, if they can be split.
    split_smaller: Callable[[], "Step"] | None = None

    @classmethod
    def of(cls, make: Callable[[Groups], "Step"], groups: Groups) -> "Step":
        """`make` builds a step from each micro-batch's members."""
        step, cuts = make(groups), [(group, len(group) // 2) for group in groups]
        halves = [half for group, at in cuts for half in (group[:at], group[at:]) if half]
        if len(halves) > len(groups):
            step.split_smaller = functools.partial(cls.of, make, halves)
        return step

    @property
    def examples(self) -> list[Example]:
        return [example for batch in self.batches for example in batch.members]

    @property
    def largest(self) -> int:
        """The size of its largest micro-batch in tokens, padding included."""
        return max((batch.input_ids.numel() for batch in self.batches), default=0)

    def counts(self) -> list[int]:
        """Its examples, their tokens, and the tokens that it computes."""
        each = [(b.examples, b.tokens, b.input_ids.numel()) for b in self.batches]
        prefix = (0, 0, self.shared_prefix[1].input_ids.numel() if self.shared_prefix else 0)
        return [sum(column) for column in zip(prefix, *each, strict=True)]


@dataclass(frozen=True)
class Collator:
    """Turns the examples of a step's micro-batches into tensors."""

    args: DataArgument
    flat: bool
    # Whether a common prefix may be computed once in a micro-batch, and once in a step.
    share: bool = False
    share_across_step: bool = False
    # The number of virtual tokens under prefix tuning. Position ids start after them.
    prefix: int = 0
    # The template's end-of-turn token, and the token that the model learns to write instead.
    replaced_end: tuple[int, int] | None = None
    # For preference examples: the sequences to run for one. Their last tokens are only targets.
    sequences_of: Callable[[Example], list[Example]] | None = None

    def __call__(self, micro_batches: Sequence[Sequence[BatchItem]]) -> Step:
        groups = [[example for item in items for example in item] for items in micro_batches]
        budgets = [sum(map(self._token_budget, items)) for items in micro_batches]
        pairs = list(zip(groups, budgets, strict=True))
        if not self.flat:
            return Step([batch for pair in pairs for batch in self._padded_batches(*pair)])
        if self.args.pad_to_max_length:
            return Step([self._batch(group, min_length=budget) for group, budget in pairs])
        length = (
            _shared_prefix_length(self._sequences([e for group in groups for e in group]))
            if self.share_across_step
            else 0
        )
        if length * (len(groups) - 1) < _MIN_TOKENS_SAVED:
            return Step([self._batch(group) for group in groups])
        prefix, as_it_is = SharedPrefix(length), dataclasses.replace(self, sequences_of=None)
        prefix_batch = as_it_is._batch([groups[0][0][:length]])
        return Step([self._batch(group, prefix) for group in groups], (prefix, prefix_batch))

    def _sequences(self, examples: list[Example]) -> list[Example]:
        if self.sequences_of is None:
            return examples
        return [sequence for example in examples for sequence in self.sequences_of(example)]

    def _token_budget(self, item: BatchItem) -> int:
        """Unless `max_length` is set, an example may be longer."""
        return max(self.args.max_length, sum(map(len, item)))

    def _padded_batches(self, examples: list[Example], budget: int) -> list[Batch]:
        # Padded, packs would outgrow their tokens many times over, so they may give several.
        if self.args.zero_padding:
            examples.sort(key=len, reverse=True)
        batches = []
        while examples:
            longest = max(map(len, self._sequences(examples)))
            width = max(self.args.max_length, longest) if self.args.pad_to_max_length else longest
            count = max(budget // width, 1)
            batches.append(self._batch(examples[:count], min_length=width))
            examples = examples[count:]
        return batches

    def _rounded(self, length: int) -> int:
        return length + -length % (self.args.pad_to_multiple_of or 1)

    def _batch(
        self, examples: list[Example], prefix: SharedPrefix | None = None, min_length: int = 0
    ) -> Batch:
        sequences, is_preference = self._sequences(examples), self.sequences_of is not None
        batch, indices = Batch.from_rows(
            [each.tokens[:-1] if is_preference else each.tokens for each in sequences],
            self.flat,
            self.prefix,
            share=self.share,
            # A pair's prompt is shared even if it is short.
            min_saved=0 if is_preference else MIN_SAVED_TOKENS,
            shared_prefix=prefix,
            width=self._rounded(min_length),
        )
        batch.members, batch.examples, batch.tokens = (
            examples,
            len(examples),
            sum(map(len, examples)),
        )
        sequences = [each[prefix.length :] for each in sequences] if prefix else sequences
        batch.target_counts = [int(each.supervised[1:].sum()) for each in sequences]
        supervised = np.concatenate([each.supervised[1:] for each in sequences])
        targets = np.concatenate([each.tokens[1:] for each in sequences])[supervised]
        if self.replaced_end:
            targets[targets == self.replaced_end[0]] = self.replaced_end[1]
        predicting = indices if is_preference else [where[:-1] for where in indices]
        batch.logit_indices = torch.from_numpy(np.concatenate(predicting)[supervised])
        batch.targets = torch.from_numpy(targets).long()
        if self.flat and self.share and not is_preference:
            batch.distinct_targets = _distinct_targets(batch.logit_indices.numpy(), targets)
        length = self._rounded(max(batch.input_ids.shape[1], min_length))
        return batch.filled(length, self.args.max_length)


def _distinct_targets(indices: NDArray[np.int64], targets: NDArray[np.int32]) -> Tensor | None:
    pairs, counts = np.unique(indices << 32 | targets, return_counts=True)
    if len(targets) <= _MIN_REPEATS * len(pairs):
        return None
    return torch.from_numpy(np.stack([*np.divmod(pairs, 2**32), counts]))


def _shared_prefix_length(examples: list[Example]) -> int:
    """How many tokens all examples start with, up to the first whose logits a loss reads."""
    common = [common_prefix_length(examples[0].tokens, example.tokens) for example in examples]
    unsupervised = [int(example.supervised.argmax()) - 1 for example in examples]
    return min(common + unsupervised, default=0)
