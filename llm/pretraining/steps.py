"""Turns a corpus's samples into steps and batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from llm.arguments.batch_rampup import BatchRampup
from llm.arguments.commands.pretrain import CorpusArgument
from llm.data.batching.batches import Batch, Step
from llm.data.batching.steps import StepSource
from llm.data.indexed.samples import Sample
from llm.parallel.ranks import Ranks
from llm.pretraining.corpus import Corpus


class _Sequence(NamedTuple):
    """Tokens that attend to each other: a sample, or one document of it."""

    inputs: NDArray[np.int64]
    targets: NDArray[np.int64]
    positions: NDArray[np.int64]


@dataclass(frozen=True)
class WindowCollator:
    """Builds a micro-batch. A sample's last token is only a target, so every input has one."""

    args: CorpusArgument
    flat: bool
    # The length of a learned prefix, and the token that ends a document.
    prefix: int
    end: int | None

    def __call__(self, samples: Sequence[Sample]) -> Batch:
        runs = [run for sample in samples for run in self._sequences(sample)]
        rows, targets, positions = zip(*runs, strict=True)
        batch, indices = Batch.from_rows(rows, self.flat, self.prefix, positions=positions)
        counted = np.concatenate(rows) != self.end if self.args.eod_mask_loss else slice(None)
        batch.logit_indices = torch.from_numpy(np.concatenate(indices)[counted])
        batch.targets = torch.from_numpy(np.concatenate(targets)[counted])
        batch.examples = len(samples)
        return batch

    def _sequences(self, sample: Sample) -> Iterator[_Sequence]:
        tokens = np.concatenate(sample).astype(np.int64)
        positions = np.arange(len(tokens))
        if self.args.reset_position_ids:
            positions = np.concatenate([np.arange(len(piece)) for piece in sample])
        ends = np.cumsum([len(piece) for piece in sample]) if self.args.reset_attention_mask else ()
        cuts = [end for end in ends if end < len(tokens) - 1]
        columns = (np.split(each, cuts) for each in (tokens[:-1], tokens[1:], positions[:-1]))
        return map(_Sequence, *columns)


@dataclass
class CorpusSteps(StepSource):
    """A step's samples follow from its number alone. The whole run counts as one epoch."""

    corpus: Corpus
    collator: WindowCollator
    ramp: BatchRampup
    count: int
    batch_size: int
    ranks: Ranks

    def __len__(self) -> int:
        return self.count

    def set_token_budget(self, tokens: int) -> None:
        self.batch_size = max(self.batch_size, tokens // self.corpus.args.max_seq_length)

    def step(self, number: int) -> Step:
        numbers = self.ramp.samples(number)[self.ranks.data_rank :: self.ranks.parallel_dims.data]
        ours, size = self.corpus.samples(numbers), self.batch_size
        groups = [ours[start : start + size] for start in range(0, len(ours), size)]
        return Step.of(lambda groups: Step(list(map(self.collator, groups))), groups)

    def describe(self) -> str:
        first, length = len(self.ramp.samples(0)), self.corpus.args.max_seq_length
        rising = f"{first:,} rising to " if first < self.ramp.full else ""
        return f"{rising}{self.ramp.full:,} samples of {length:,} tokens"
