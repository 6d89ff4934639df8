"""Builds the tensors of a micro-batch, flat or padded."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llm.arguments import DataArgument
from llm.data.examples import Example
from llm.data.layout import Layout, arrange


@dataclass
class Batch:
    """A flat batch has one row and a layout. A padded one has a row for each example."""

    input_ids: Tensor
    position_ids: Tensor
    # How many examples each place stands for: 0 for padding, more than 1 where it is shared.
    uses: Tensor
    # The flattened places whose output predicts a supervised token, and those tokens.
    predictors: Tensor
    targets: Tensor
    layout: Layout | None
    examples: int
    # The examples' own tokens, however many places they take.
    tokens: int

    def to(self, device: torch.device) -> Self:
        names = ("input_ids", "position_ids", "uses", "predictors", "targets")
        # A copy from pageable memory need not wait on CUDA; elsewhere it is not safe.
        eager = device.type == "cuda"
        moved = {name: getattr(self, name).to(device, non_blocking=eager) for name in names}
        return dataclasses.replace(self, **moved)


@dataclass(frozen=True)
class Collator:
    args: DataArgument
    flat: bool
    share: bool
    pad_token: int = 0

    def __call__(self, units: Sequence[Sequence[Example]]) -> list[Batch]:
        """Collates a micro-batch of units, which are packs or single examples."""
        examples = [example for unit in units for example in unit]
        budget = len(units) * self.args.max_length
        if self.flat:
            return [self._flat(examples, budget if self.args.pad_to_max_length else 0)]
        # Padded, packs would outgrow their tokens many times over, so they may give several.
        if self.args.zero_padding:
            examples.sort(key=len, reverse=True)
        batches = []
        while examples:
            longest = max(map(len, examples))
            width = self.args.max_length if self.args.pad_to_max_length else longest
            count = budget // width
            batches.append(self._padded(examples[:count], self._rounded(width)))
            examples = examples[count:]
        return batches

    def _rounded(self, length: int) -> int:
        return length + -length % (self.args.pad_to_multiple_of or 1)

    def _flat(self, examples: list[Example], least: int) -> Batch:
        layout, places = arrange([example.tokens for example in examples], self.share)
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
        input_ids, position_ids, uses = np.zeros((3, shape[0] * shape[1]), dtype=np.int64)
        input_ids[:] = self.pad_token
        predictors, targets = [], []
        for example, place in zip(examples, places, strict=True):
            input_ids[place] = example.tokens
            position_ids[place] = np.arange(len(example))
            uses[place] += 1
            predictors.append(place[:-1][example.supervised[1:]])
            targets.append(example.tokens[1:][example.supervised[1:]])
        return Batch(
            input_ids=torch.from_numpy(input_ids).view(shape),
            position_ids=torch.from_numpy(position_ids).view(shape),
            uses=torch.from_numpy(uses).view(shape),
            predictors=torch.from_numpy(np.concatenate(predictors)),
            targets=torch.from_numpy(np.concatenate(targets)).long(),
            layout=layout,
            examples=len(examples),
            tokens=sum(map(len, examples)),
        )
