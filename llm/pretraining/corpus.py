"""A split of a blended corpus, as the trainer reads it."""

import hashlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from llm.arguments.pretrain import SPLITS, CorpusArgument
from llm.data.examples import Example
from llm.data.indexed.samples import VERSION, Sample, Windows, blended
from llm.errors import InputError
from llm.pretraining.sources import Ingredient

_PROBED_BLOCKS, _BLOCK = 64, 1024


class Corpus:
    """`train` has no end. A split that is scored has its first `most` samples, and none twice."""

    day = None

    def __init__(
        self,
        args: CorpusArgument,
        inputs: Sequence[Ingredient],
        split: str,
        seed: int,
        most: int = -1,
    ) -> None:
        self.args, self.inputs, self.weights = args, inputs, [each.weight for each in inputs]
        self.windows: list[Windows] = []
        for each in inputs:
            documents = _ranges(len(each.file), args.shares)[split]
            windows = Windows(
                each.file, documents, args.max_seq_length, seed, each.cache, split != "train"
            )
            if not len(windows):
                raise InputError(
                    f"{each.name} has {len(each.file):,} documents, and split = {args.split!r} "
                    f"leaves {split} none with two tokens. Change split, or add documents."
                )
            windows[0]  # its first pass is indexed now, and not in the first step
            self.windows.append(windows)
        self._scored = None if split == "train" else self._choose(most)

    def __len__(self) -> int:
        """Of `train`, the samples in one pass over every source."""
        return sum(map(len, self.windows)) if self._scored is None else len(self._scored)

    def samples(self, numbers: range) -> list[Sample]:
        if self._scored is None:
            chosen = blended(self.weights, range(numbers.start, max(numbers.stop, numbers.start)))
        else:
            chosen = self._scored[numbers.start : numbers.stop]
        return [self.windows[source][number] for source, number in chosen[:: numbers.step]]

    def example(self, number: int) -> Example:
        (pieces,) = self.samples(range(number, number + 1))
        tokens = np.concatenate(pieces).astype(np.int32)[: max(self.args.max_seq_length, 2)]
        return Example(tokens, np.arange(len(tokens)) > 0)

    def by_data_set(self) -> dict[str, "Corpus"]:
        """A blend is scored as one."""
        return {"blend": self}

    @property
    def fallbacks(self) -> list[str]:
        return [fallback for each in self.inputs for fallback in each.cache.fallbacks]

    def fingerprint(self) -> str:
        """Of the weights, every document's length, and tokens from all over each file."""
        digest = hashlib.sha256(
            str([VERSION, [w / sum(self.weights) for w in self.weights]]).encode()
        )
        for windows in self.windows:
            tokens = windows.file.tokens
            digest.update(f"{windows.digest}{windows.documents}".encode())
            for start in range(0, len(tokens), max(len(tokens) // _PROBED_BLOCKS, _BLOCK)):
                digest.update(tokens[start : start + _BLOCK].astype("<i8").tobytes())
        return digest.hexdigest()[:16]

    def summary(self) -> dict[str, Any]:
        sets = {
            each.name: {
                "share": each.weight / sum(self.weights),
                "documents": len(windows.documents),
                "tokens": windows.tokens,
                "examples": len(windows),
                **each.rows,
            }
            for each, windows in zip(self.inputs, self.windows, strict=True)
        }
        tokens = sum(windows.tokens for windows in self.windows)
        return {
            "fingerprint": self.fingerprint(),
            "examples": len(self),
            "tokens": tokens,
            "data_sets": sets,
        }

    def _choose(self, most: int) -> list[tuple[int, int]]:
        """In the blend's order and shares, for as long as each source lasts."""
        due = [
            ((number + 0.5) / weight, source, number)
            for source, (weight, windows) in enumerate(zip(self.weights, self.windows, strict=True))
            for number in range(len(windows))[: most if most > 0 else None]
        ]
        return [(source, number) for _, source, number in sorted(due)[: most if most > 0 else None]]


def _ranges(count: int, shares: dict[str, float]) -> dict[str, range]:
    """Runs of documents, in the file's order. A share that would round to none gets one."""
    total = sum(shares.values())
    ends = [round(count * share / total) for share in itertools.accumulate(shares.values())]
    for later in (2, 1):
        ends[later - 1] = max(min(ends[later - 1], ends[later] - bool(shares[SPLITS[later]])), 0)
    return {
        split: range(*pair)
        for split, pair in zip(SPLITS, itertools.pairwise([0, *ends]), strict=True)
    }
