"""ROUGE and BLEU as PaddleNLP's `llm/` toolkit computes them: on characters, from 0 to 1."""

import math
from collections import Counter
from collections.abc import Sequence

_BETA = 1.2

# Outputs, each with its reference.
Pairs = Sequence[tuple[str, str]]


def rouge_and_bleu(pairs: Pairs) -> dict[str, float]:
    return {
        "rouge1": _rouge(pairs, 1),
        "rouge2": _rouge(pairs, 2),
        "rougel": sum(_rouge_l(*pair) for pair in pairs) / len(pairs),
        "bleu4": _bleu(pairs),
    }


def closest_reference(output: str, references: Sequence[str]) -> str:
    if len(references) == 1:  # as in most data, where ROUGE-L need not be computed twice
        return references[0]
    return max(references, key=lambda reference: _rouge_l(output, reference))


def _ngrams(text: str, n: int) -> Counter[str]:
    return Counter(text[start : start + n] for start in range(len(text) - n + 1))


def _rouge(pairs: Pairs, n: int) -> float:
    """The recall of distinct n-grams, with the counts of all rows pooled."""
    found = sum(len(_ngrams(output, n) & _ngrams(reference, n)) for output, reference in pairs)
    return found / max(sum(len(_ngrams(reference, n)) for _, reference in pairs), 1)


def _rouge_l(output: str, reference: str) -> float:
    """The F-score of the longest common subsequence."""
    common = _longest_common_subsequence(output, reference)
    return (1 + _BETA**2) * common / max(len(output) + _BETA**2 * len(reference), 1)


def _longest_common_subsequence(first: str, second: str) -> int:
    """Bit-parallel: a row of the usual table is an integer, with a zero bit where it increases."""
    places: Counter[str] = Counter()
    for index, character in enumerate(first):
        places[character] |= 1 << index
    row = ones = (1 << len(first)) - 1
    for character in second:
        matches = row & places[character]
        row = ((row + matches) | (row - matches)) & ones
    return len(first) - row.bit_count()


def _bleu(pairs: Pairs) -> float:
    """Corpus BLEU-4, without smoothing."""
    product = 1.0
    for n in range(1, 5):
        ngrams = [(_ngrams(output, n), _ngrams(reference, n)) for output, reference in pairs]
        found = sum((ours & theirs).total() for ours, theirs in ngrams)
        product *= found / max(sum(ours.total() for ours, _ in ngrams), 1)
    written, expected = (sum(map(len, texts)) for texts in zip(*pairs, strict=True))
    return product**0.25 * math.exp(min(1 - expected / max(written, 1), 0))
