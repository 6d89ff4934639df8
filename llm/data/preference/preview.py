"""What a dry run says about preference data."""

from collections.abc import Iterator, Mapping

import numpy as np

from llm.data.examples import Examples

# Larger splits are sampled.
_MAX_PAIRS = 20_000


def show_preferences(splits: Mapping[str, Examples]) -> Iterator[str]:
    for name, split in splits.items():
        if split.row_kind == "ratings":
            good = int((split.column("rating") > 0).sum())
            yield f"{name}: {good:,} replies are rated good, and {len(split) - good:,} bad."
        elif len(numbers := np.flatnonzero(split.column("second"))):
            sample = numbers[:: -(-len(numbers) // _MAX_PAIRS)]
            pairs = (split.example(number).split() for number in sample)
            chosen, rejected = np.array(
                [[each.supervised.sum() for each in pair] for pair in pairs]
            ).T
            yield (
                f"{name}: a chosen reply has {chosen.mean():.1f} tokens on average, and a rejected "
                f"one {rejected.mean():.1f}: a difference of {(chosen - rejected).mean():+.1f}."
            )
            yield (
                f"  The chosen reply is the longer in {(chosen > rejected).mean():.0%} of pairs, "
                f"and the shorter in {(chosen < rejected).mean():.0%}."
            )
