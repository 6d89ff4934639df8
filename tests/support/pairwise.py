"""Chooses a few cases of a test matrix that still try every pair of options together."""

import itertools


def pairs_in(case):
    """Every two options of a case. Values are compared by their repr, since some are dicts."""
    options = [(axis, repr(value)) for axis, value in enumerate(case)]
    return set(itertools.combinations(options, min(2, len(options))))


def covering_indices(cases):
    """The positions of some cases that together have every pair that any case has."""
    missing = [pairs_in(case) for case in cases]
    chosen = []
    while any(missing):
        best = max(range(len(missing)), key=lambda index: len(missing[index]))
        chosen.append(best)
        missing = [pairs - missing[best] for pairs in missing]
    return sorted(chosen)


def pairwise(*axes):
    """Some of `itertools.product(*axes)`, with every pair of values from two different axes."""
    cases = list(itertools.product(*axes))
    return [cases[index] for index in covering_indices(cases)]
