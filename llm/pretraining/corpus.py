"""A split of a blended corpus, as the trainer reads it."""

import copy
import dataclasses
import hashlib
import itertools
import logging
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from llm.arguments.commands.pretrain import SPLITS, CorpusArgument
from llm.data.examples import Example
from llm.data.indexed.duplicates import documents_repeated_in
from llm.data.indexed.samples import VERSION, Sample, SampleWindows, blend_indices
from llm.errors import InputError
from llm.pretraining.sources import CorpusSource

logger = logging.getLogger(__name__)

_PROBED_BLOCKS, _BLOCK = 64, 1024
# How much is scored by default. A corpus's dev share may have billions of tokens.
_FINAL_TOKENS, _PERIODIC_TOKENS, _LEAST_SAMPLES = 2**24, 2**17, 16


class Corpus:
    """The samples of one split. `train` is endless, and repeats its sources as needed.

    A dev or test split has its first `max_samples` samples, and none twice. A `max_samples` of -1
    means all, and 0 means the default for a final score.
    """

    day = None

    def __init__(
        self,
        args: CorpusArgument,
        inputs: Sequence[CorpusSource],
        split: str,
        seed: int,
        max_samples: int = -1,
    ) -> None:
        self.args, self.split, self._is_asked = args, split, bool(max_samples)
        self.inputs: list[CorpusSource] = []
        self.windows: list[SampleWindows] = []
        self._repeated: list[int] = []
        trained = _documents(args, inputs, "train")
        for each, documents in _documents(args, inputs, split):
            unseen = documents if split == "train" else _unseen(each, documents, trained)
            windows = SampleWindows(
                each.file, unseen, args.max_seq_length, seed, each.cache, split != "train"
            )
            if len(documents) and not len(unseen):
                raise InputError(
                    f"Every {split} document of {each.name} is in the training data too, so none "
                    "is held out. Remove the copies, or change split."
                )
            if not len(windows):
                raise InputError(
                    f"{each.name} has {len(each.file):,} documents, and split = {args.split!r} "
                    f"leaves {split} none with two tokens. Change split, or add documents."
                )
            windows[0]  # its first pass is indexed now, and not in the first step
            self.inputs.append(each)
            self.windows.append(windows)
            self._repeated.append(len(documents) - len(unseen))
        if repeated := sum(self._repeated):
            logger.warning(
                f"Documents of {split} that are in train too are not scored: {repeated:,}."
            )
        self.weights = [each.weight for each in self.inputs]
        self.total = sum(map(len, self.windows))
        max_samples = max_samples or self._samples_in(_FINAL_TOKENS)
        self._scored = None if split == "train" else self._choose(max_samples)
        if len(self) < self.total:
            logger.info(
                f"The {split} score is of the first {len(self):,} of {self.total:,} samples, in a "
                "shuffled order. `--eval_samples -1` scores all."
            )

    def periodic(self) -> Self:
        """What is scored during training: the same samples each time, whatever the batch size."""
        sample = copy.copy(self)
        if self._scored and not self._is_asked:
            sample._scored = self._scored[: self._samples_in(_PERIODIC_TOKENS)]
        return sample

    def _samples_in(self, tokens: int) -> int:
        return max(tokens // self.args.max_seq_length, _LEAST_SAMPLES)

    def __len__(self) -> int:
        """For `train`, the samples in one pass over every source."""
        return self.total if self._scored is None else len(self._scored)

    def samples(self, numbers: range) -> list[Sample]:
        if self._scored is None:
            chosen = blend_indices(
                self.weights, range(numbers.start, max(numbers.stop, numbers.start))
            )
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
        """A hash of the blend's weights, the documents' lengths, and a sample of the tokens."""
        digest = hashlib.sha256(
            str([VERSION, [w / sum(self.weights) for w in self.weights]]).encode()
        )
        for windows in self.windows:
            tokens = windows.file.tokens
            documents = windows.documents
            chosen = documents if isinstance(documents, range) else documents.tolist()
            digest.update(f"{windows.digest}{chosen}".encode())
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
                **({"documents_also_in_train": repeated} if repeated else {}),
                **each.rows,
            }
            for each, windows, repeated in zip(
                self.inputs, self.windows, self._repeated, strict=True
            )
        }
        tokens = sum(windows.tokens for windows in self.windows)
        return {
            "fingerprint": self.fingerprint(),
            "examples": len(self),
            "tokens": tokens,
            "data_sets": sets,
        }

    def _choose(self, max_samples: int) -> list[tuple[int, int]]:
        """The (source, sample) pairs to score: in the blend's shares, while each source lasts."""
        due = [
            ((number + 0.5) / weight, source, number)
            for source, (weight, windows) in enumerate(zip(self.weights, self.windows, strict=True))
            for number in range(len(windows))[: max_samples if max_samples > 0 else None]
        ]
        return [
            (source, number)
            for _, source, number in sorted(due)[: max_samples if max_samples > 0 else None]
        ]


def _documents(
    args: CorpusArgument, inputs: Sequence[CorpusSource], split: str
) -> list[tuple[CorpusSource, range]]:
    """A split's own files, or else its share of each training file."""
    own = {each.split for each in inputs} - {"train"}
    if split in own:
        return [(each, range(len(each.file))) for each in inputs if each.split == split]
    shares = {name: 0 if name in own else share for name, share in args.shares.items()}
    training = (each for each in inputs if each.split == "train")
    divided = (_divide(each, shares, args.max_seq_length) for each in training)
    return [(each, ranges[split]) for each, ranges in divided]


def _divide(
    source: CorpusSource, shares: dict[str, float], length: int
) -> tuple[CorpusSource, dict[str, range]]:
    """Splits by documents, as Megatron does, or by tokens where that would starve a split.

    A book's documents may be a title, the whole text, and "The End".
    """
    ranges = _ranges(len(source.file), shares)
    if not source.is_prose:
        return source, ranges
    due = _ranges(len(source.file.tokens), shares, least=2)
    sizes = {name: source.file.lengths[r.start : r.stop].sum() for name, r in ranges.items()}
    if all(sizes[name] >= min(len(due[name]) / 2, length) for name in SPLITS):
        return source, ranges
    file = source.file.cut_at([tokens.stop for tokens in due.values()])
    starts = file.offsets // file.tokens.itemsize
    ranges = {name: range(*starts.searchsorted([r.start, r.stop])) for name, r in due.items()}
    return dataclasses.replace(source, file=file), ranges


def _unseen(
    held: CorpusSource, documents: range, trained: Sequence[tuple[CorpusSource, range]]
) -> range | NDArray[Any]:
    """The documents that have no copy in the training data. The slow search is cached."""
    facts = [(each.scan, len(each.file), some) for each, some in [(held, documents), *trained]]
    others = [(each.file, some) for each, some in trained]
    repeated = held.cache.get(
        ["repeated", *facts], lambda: documents_repeated_in(held.file, documents, others)
    )
    if not len(repeated):
        return documents
    return np.setdiff1d(np.arange(documents.start, documents.stop), repeated)


def _ranges(count: int, shares: dict[str, float], least: int = 1) -> dict[str, range]:
    """Each split's range of documents. A share that would round to fewer gets `least`."""
    total = sum(shares.values())
    ends = [round(count * share / total) for share in itertools.accumulate(shares.values())]
    for later in (2, 1):
        reserved = least if shares[SPLITS[later]] else 0
        ends[later - 1] = max(min(ends[later - 1], ends[later] - reserved), 0)
    return {
        split: range(*pair)
        for split, pair in zip(SPLITS, itertools.pairwise([0, *ends]), strict=True)
    }
