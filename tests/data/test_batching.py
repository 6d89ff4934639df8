"""Packing, layouts and the order of steps."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm.arguments import DataArgument, ModelArgument
from llm.data import Examples
from llm.data.batching.batches import Collator
from llm.data.batching.layout import build_layout
from llm.data.batching.packing import pack
from llm.data.batching.steps import EpochSteps, MicroBatcher
from llm.modeling import load_tokenizer
from tests.conftest import SMOLLM, shared_file
from tests.support.rows import load_path


@pytest.mark.parametrize("seed", range(5))
def test_packs_hold_every_example_once_and_are_full(seed):
    lengths = np.random.default_rng(seed).lognormal(5, 0.9, 3000).astype(int).clip(2, 2048)
    packs = pack(lengths, 2048)
    assert sorted(index for one in packs for index in one) == list(range(3000))
    assert max(lengths[one].sum() for one in packs) <= 2048
    assert lengths.sum() / (len(packs) * 2048) > 0.98


@given(st.lists(st.integers(1, 50), min_size=1), st.integers(50, 120))
@pytest.mark.thorough
def test_no_two_packs_would_fit_in_one(lengths, capacity):
    packs = pack(np.array(lengths), capacity)
    assert sorted(index for one in packs for index in one) == list(range(len(lengths)))
    sizes = sorted(sum(lengths[index] for index in one) for one in packs)
    assert sizes[-1] <= capacity and (len(sizes) == 1 or sizes[0] + sizes[1] > capacity)


@pytest.mark.hub
def test_dolly_packs_are_full():
    tokenizer = load_tokenizer(ModelArgument(model_name_or_path=SMOLLM))
    lengths = load_path(shared_file("data/dolly"), tokenizer).lengths
    assert len(lengths) == 3000
    assert lengths.sum() / (len(pack(lengths, 2048)) * 2048) > 0.98


@pytest.mark.parametrize("seed", range(30))
def test_each_token_of_a_layout_sees_exactly_its_own_past(seed):
    rng = np.random.default_rng(seed)
    pieces = [rng.integers(0, 300, rng.integers(1, 40), dtype=np.int32) for _ in range(3)]
    choices = [rng.integers(0, 3, rng.integers(1, 5)) for _ in range(rng.integers(1, 20))]
    rows = [np.concatenate([pieces[index] for index in choice]) for choice in choices]
    layout, places = build_layout(rows, share=True)

    tokens, sees = np.full(layout.length, -1), {}
    for row, place in zip(rows, places, strict=True):
        tokens[place] = row
    for index, segment in enumerate(layout.segments):
        lineage = layout.places((*segment.ancestors, index)).tolist()
        sees |= {p: lineage[: lineage.index(p) + 1] for p in layout.places([index]).tolist()}
    assert (tokens >= 0).all()
    for row, place in zip(rows, places, strict=True):
        for length in range(1, len(row) + 1):
            assert tokens[sees[place[length - 1]]].tolist() == row[:length].tolist()


def numbered(count, **options):
    rows = [{"input_ids": [1, n], "labels": [-100, n]} for n in range(count)]
    return Examples.from_rows(rows, DataArgument(**options))


def members(step):
    return sorted(target for batch in step.batches for target in batch.targets.tolist())


def test_a_step_has_the_same_examples_however_it_is_divided():
    examples = numbered(21)
    collator = Collator(examples.args, flat=True)
    whole = EpochSteps(examples, MicroBatcher(collator, 8), seed=1)
    ranks = [
        EpochSteps(examples, MicroBatcher(collator, 2, 2, rank, world_size=2), 1)
        for rank in range(2)
    ]
    steps = [members(whole.step(number)) for number in range(6)]
    for number, expected in enumerate(steps):
        assert sorted(n for rank in ranks for n in members(rank.step(number))) == expected
    for epoch in (steps[:3], steps[3:]):
        assert sorted(n for step in epoch for n in step) == list(range(21))
    assert steps[0] != steps[3]


@pytest.mark.parametrize(
    ("options", "flat", "shapes"),
    [
        ({}, True, [(1, 6)]),
        ({}, False, [(3, 2)]),
        ({"pad_to_multiple_of": 8}, True, [(1, 8)]),
        ({"pad_to_multiple_of": 8}, False, [(3, 8)]),
        ({"pad_to_max_length": True}, True, [(1, 30)]),
        ({"pad_to_max_length": True}, False, [(3, 10)]),
        ({"zero_padding": True}, True, [(1, 30)]),
        ({"zero_padding": True, "pad_to_max_length": True}, False, [(3, 10)] * 5),
    ],
)
def test_batch_shapes(options, flat, shapes):
    examples = numbered(15, max_length=10, **options)
    step = EpochSteps(examples, MicroBatcher(Collator(examples.args, flat), 3)).step(0)
    assert [tuple(batch.input_ids.shape) for batch in step.batches] == shapes
