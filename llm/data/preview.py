"""Describes splits for a dry run: a few examples, their lengths, and what was dropped."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from llm.data.duplicates import IN_TRAIN, RowMatches, find_duplicates
from llm.data.examples import Example, Examples
from llm.display import format_table, printable

_PERCENTILES = {"min": 0, "50%": 50, "90%": 90, "99%": 99, "max": 100}
_EDGE_CHARACTERS, _EDGE_SPANS = 200, 4


def show_examples(split: Examples, tokenizer: Any) -> Iterator[str]:
    """Each data set's first example, a typical one, the longest, and one that was truncated."""
    index = np.concatenate([part.block.index for part in split.parts])
    owners = [part for part in split.parts for _ in range(len(part.block.index))]
    by_length = np.argsort(index["length"], kind="stable")
    chosen = {int(by_length[-1]): "the longest", int(by_length[len(index) // 2]): "typical"}
    if index["cut"].any():
        chosen[int(index["cut"].argmax())] = "cut"
    firsts = [0, *itertools.accumulate(len(part.block.index) for part in split.parts[:-1])]
    for number in dict.fromkeys([*(n for n in firsts if n < len(index)), *reversed(chosen)]):
        entry, why = index[number], f" ({chosen[number]})" if number in chosen else ""
        place = printable(owners[number].where(entry))
        yield f"{place}{why}: {entry['length']:,} tokens, {entry['supervised']:,} learned"
        if (example := split.example(number)).is_pair:
            first, second = example.split()
            yield from _elided(list(_spans(first, tokenizer, "CHOSEN")))
            yield from _elided(list(_spans(second[entry["shared"] :], tokenizer, "REJECTED")))
        else:
            label = {0: "LEARNED", 1: "GOOD", -1: "BAD"}[example.rating]
            yield from _elided(list(_spans(example, tokenizer, label)))


def _spans(example: Example, tokenizer: Any, label: str) -> Iterator[str]:
    edges = [0, *(np.flatnonzero(np.diff(example.supervised)) + 1), len(example)]
    for start, end in itertools.pairwise(edges):
        text = tokenizer.decode(example.tokens[start:end], clean_up_tokenization_spaces=False)
        if len(text) > 2 * _EDGE_CHARACTERS + 40:
            left_out = f" [... {len(text) - 2 * _EDGE_CHARACTERS:,} characters ...] "
            text = text[:_EDGE_CHARACTERS] + left_out + text[-_EDGE_CHARACTERS:]
        yield f"{label if example.supervised[start] else 'given':>9} | {printable(text)}"


def _elided(spans: list[str]) -> list[str]:
    if len(spans) > 2 * _EDGE_SPANS + 1:
        spans[_EDGE_SPANS:-_EDGE_SPANS] = [
            f"          [... {len(spans) - 2 * _EDGE_SPANS} spans ...]"
        ]
    return spans


def show_lengths(splits: Mapping[str, Examples]) -> Iterator[str]:
    rows = [["", *_PERCENTILES]]
    for name, split in splits.items():
        for label, column in ((name, "length"), ("  learned", "supervised")):
            counts = split.lengths if column == "length" else split.column(column)
            ranks = np.percentile(counts, list(_PERCENTILES.values()), method="nearest")
            rows.append([label, *(f"{count:,}" for count in ranks)])
    yield from format_table(rows)


def show_rows(splits: Mapping[str, Examples]) -> Iterator[str]:
    for name, split in splits.items():
        account = split.account
        yield f"{name}: {account.balance()}"
        yield f"  truncated: {account.truncated:,}"
        yield f"  duplicated: {printable(str(find_duplicates(split)))}"
        if name != "train" and "train" in splits:
            found = RowMatches(account.dropped.get(IN_TRAIN, 0), account.places.get(IN_TRAIN, []))
            yield f"  {IN_TRAIN}: {printable(str(found))}"
        if len(split.parts) > 1:
            for part in split.parts:
                own = part.block.account
                yield f"  {part.name}: {own.examples:,} examples, {own.tokens:,} tokens"
