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
from llm.data.batching.layout import Layout, SharedPrefix, build_layout, common_prefix_length
from llm.data.examples import Example

# A stem costs a pass of its own, which reads every weight however few its tokens are.
_LEAST_SAVED_BY_STEM = 256

# A pack, or a single example.
BatchItem = Sequence[Example]
Groups = Sequence[Sequence[Any]]


@dataclass
class Batch:
    """A flat batch has one row and a layout. A padded one has a row for each example."""

    input_ids: Tensor
    position_ids: Tensor
    # How many examples each place stands for: 0 for padding, more than 1 where it is shared.
    use_counts: Tensor
    # The flattened places whose output predicts a supervised token, and those tokens.
    logit_indices: Tensor
    targets: Tensor
    layout: Layout | None
    examples: int
    # The examples' own tokens, however many places they take.
    tokens: int

    def to(self, device: torch.device) -> Self:
        names = ("input_ids", "position_ids", "use_counts", "logit_indices", "targets")
        # A copy from pageable memory need not wait on CUDA; elsewhere it is not safe.
        eager = device.type == "cuda"
        moved = {name: getattr(self, name).to(device, non_blocking=eager) for name in names}
        return dataclasses.replace(self, **moved)

    @classmethod
    def filler(cls, flat: bool) -> Self:
        """One without a loss, for a rank that must keep step with the others."""
        layout, nothing = Layout(), torch.zeros(0, dtype=torch.long)
        layout.add(2)
        tokens, positions, use_counts = torch.tensor([[[0, 0]], [[0, 1]], [[1, 1]]])
        return cls(tokens, positions, use_counts, nothing, nothing, layout if flat else None, 0, 0)

    def filled(self, multiple: int) -> Self:
        """With a segment that nothing sees, to make a flat batch's length a multiple of this."""
        if not (self.layout and (lack := -self.layout.length % multiple)):
            return self
        layout = dataclasses.replace(self.layout, segments=[*self.layout.segments], kernel_cache={})
        layout.add(lack)
        names = ("input_ids", "position_ids", "use_counts")
        longer: Any = {name: F.pad(getattr(self, name), (0, lack)) for name in names}
        return dataclasses.replace(self, layout=layout, **longer)


@dataclass
class Step:
    """One process's micro-batches in an optimizer step."""

    batches: list[Batch]
    # The stem that they go on from, if any, and the batch that computes it.
    stem: tuple[SharedPrefix, Batch] | None = None
    # Makes the same step in smaller micro-batches, if it can be.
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
    def largest(self) -> int:
        """The places of its largest micro-batch."""
        return max((batch.input_ids.numel() for batch in self.batches), default=0)

    def counts(self) -> list[int]:
        """Its supervised tokens, examples, tokens, and the places that it computes."""
        each = [(len(b.targets), b.examples, b.tokens, b.input_ids.numel()) for b in self.batches]
        stem = (0, 0, 0, self.stem[1].input_ids.numel() if self.stem else 0)
        return [sum(column) for column in zip(stem, *each, strict=True)]


@dataclass(frozen=True)
class Collator:
    args: DataArgument
    flat: bool
    # Whether a common prefix may be computed once in a micro-batch, and once in a step.
    share: bool = False
    share_across_step: bool = False
    # The length of the model's learned prefix, after which positions start.
    prefix: int = 0
    # As a target, the first token is replaced by the second. As an input, it stays.
    replaced_end: tuple[int, int] | None = None

    def __call__(self, micro_batches: Sequence[Sequence[BatchItem]]) -> Step:
        groups = [[example for unit in units for example in unit] for units in micro_batches]
        budgets = [sum(map(self._room, units)) for units in micro_batches]
        pairs = list(zip(groups, budgets, strict=True))
        if not self.flat:
            return Step([batch for pair in pairs for batch in self._padded_batches(*pair)])
        if self.args.pad_to_max_length:
            return Step([self._flat(group, least=budget) for group, budget in pairs])
        length = _stem_length(groups) if self.share_across_step else 0
        if length * (len(groups) - 1) < _LEAST_SAVED_BY_STEM:
            return Step([self._flat(group) for group in groups])
        stem = SharedPrefix(length)
        start = self._flat([groups[0][0][:length]])
        return Step([self._flat(group, stem) for group in groups], (stem, start))

    def _room(self, unit: BatchItem) -> int:
        """Unless `max_length` is set, an example may be longer."""
        return max(self.args.max_length, sum(map(len, unit)))

    def _padded_batches(self, examples: list[Example], budget: int) -> list[Batch]:
        # Padded, packs would outgrow their tokens many times over, so they may give several.
        if self.args.zero_padding:
            examples.sort(key=len, reverse=True)
        batches = []
        while examples:
            longest = max(map(len, examples))
            width = max(self.args.max_length, longest) if self.args.pad_to_max_length else longest
            count = budget // width
            batches.append(self._padded(examples[:count], self._rounded(width)))
            examples = examples[count:]
        return batches

    def _rounded(self, length: int) -> int:
        return length + -length % (self.args.pad_to_multiple_of or 1)

    def _flat(
        self, examples: list[Example], stem: SharedPrefix | None = None, least: int = 0
    ) -> Batch:
        examples = [example[stem.length :] for example in examples] if stem else examples
        layout, places = build_layout([example.tokens for example in examples], self.share)
        layout.stem, layout.prefix = stem, self.prefix
        length = self._rounded(max(layout.length, least))
        while layout.length < length:  # filler, which nothing sees and no loss reads
            layout.add(min(length - layout.length, self.args.max_length))
        return self._batch(examples, places, (1, length), layout)

    def _padded(self, examples: list[Example], width: int) -> Batch:
        places = [row * width + np.arange(len(example)) for row, example in enumerate(examples)]
        return self._batch(examples, places, (len(examples), width), None)

    def _batch(
        self,
        examples: list[Example],
        places: list[NDArray[np.int64]],
        shape: tuple[int, int],
        layout: Layout | None,
    ) -> Batch:
        input_ids, position_ids, use_counts = np.zeros((3, shape[0] * shape[1]), dtype=np.int64)
        past = layout.past if layout else self.prefix
        logit_indices, targets = [], []
        for example, place in zip(examples, places, strict=True):
            input_ids[place] = example.tokens
            position_ids[place] = np.arange(past, past + len(example))
            use_counts[place] += 1
            logit_indices.append(place[:-1][example.supervised[1:]])
            targets.append(example.tokens[1:][example.supervised[1:]])
        learned = np.concatenate(targets)
        if self.replaced_end:
            learned[learned == self.replaced_end[0]] = self.replaced_end[1]
        return Batch(
            input_ids=torch.from_numpy(input_ids).view(shape),
            position_ids=torch.from_numpy(position_ids).view(shape),
            use_counts=torch.from_numpy(use_counts).view(shape),
            logit_indices=torch.from_numpy(np.concatenate(logit_indices)),
            targets=torch.from_numpy(learned).long(),
            layout=layout,
            examples=len(examples),
            tokens=sum(past - self.prefix + len(example) for example in examples),
        )


def _stem_length(groups: list[list[Example]]) -> int:
    """The tokens that all examples start with, short of any whose output a loss reads."""
    examples = [example for group in groups for example in group]
    common = [common_prefix_length(examples[0].tokens, example.tokens) for example in examples]
    unread = [int(example.supervised.argmax()) - 1 for example in examples]
    return min(common + unread, default=0)
