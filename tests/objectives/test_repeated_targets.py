"""The head runs once for a target that several examples share, and the result is the stock one."""

import pytest

from llm.objectives.sft import CrossEntropy
from llm.training import SFTTrainer
from tests.support import tiny
from tests.support.stock import assert_same_step, one_step_trainer, run_step, stock_step, with_lora

TOKENS = list(range(10, 90))
# A log of four turns, each with 12 prompt and 8 reply tokens, and a row that branches off.
ROWS = [
    {"input_ids": ids, "labels": [token if at % 20 >= 12 else -100 for at, token in enumerate(ids)]}
    for ids in [*(TOKENS[:end] for end in (20, 40, 60, 80)), [*TOKENS[:56], 5, 6, 7, 8]]
]
# 36 targets differ, and 3 more lie in a run that is too short to be shared.
TARGETS, DISTINCT = 104, 39


def head_rows(trainer):
    """Gathers how many rows each of the run's losses is computed from."""
    rows, loss = [], trainer.criterion.objective.loss
    trainer.criterion.objective.loss = lambda out, b: rows.append(len(out.hidden)) or loss(out, b)
    return rows


@pytest.mark.parametrize("adapt", [with_lora, lambda model: model], ids=["lora", "full"])
def test_the_head_runs_on_distinct_targets_and_gives_the_stock_step(adapt, tmp_path):
    model = adapt(tiny.model())
    trainer = one_step_trainer(model, ROWS, tmp_path)
    rows, expected = head_rows(trainer), stock_step(model, ROWS)
    assert_same_step(run_step(trainer), expected)
    assert rows == [DISTINCT]
    assert trainer.evaluate(ROWS)["eval_loss"] == pytest.approx(expected[0], rel=1e-5)


@pytest.mark.parametrize(
    ("family", "config", "keys"),
    [("llama", {}, {"token_weighting": "dft"}), ("mixtral", {"output_router_logits": True}, {})],
)
def test_weights_and_the_balancing_loss_count_every_target(
    family, config, keys, tmp_path, monkeypatch
):
    def step(expected_rows):
        trainer = one_step_trainer(tiny.model(family, **config), ROWS, tmp_path, **keys)
        rows, result = head_rows(trainer), run_step(trainer)
        assert rows == [expected_rows]
        return result

    ours = step(DISTINCT)
    monkeypatch.setattr(CrossEntropy, "takes_distinct_targets", False)
    assert_same_step(ours, step(TARGETS))


def test_an_override_that_changes_the_targets_is_obeyed(tmp_path):
    def compute_loss(model, inputs, **keys):
        inputs.targets = inputs.targets * 0 + 9
        return SFTTrainer.compute_loss(trainer, model, inputs, **keys)

    trainer = one_step_trainer(tiny.model(), ROWS, tmp_path)
    trainer.compute_loss = compute_loss
    nines = [
        row | {"labels": [label if label < 0 else 9 for label in row["labels"]]} for row in ROWS
    ]
    assert_same_step(run_step(trainer), stock_step(tiny.model(), nines))
