"""How often the host waits for the GPU in a step, in each stage."""

from contextlib import ExitStack

import pytest
import torch
from transformers import AutoModelForSequenceClassification, TrainerCallback

from llm.data.batching.layout import Layout
from llm.modeling.recurrent import recurrences
from tests.gpu.test_speedups import ROWS, Launches
from tests.support import tiny
from tests.support.post_training import conversations, prompts, save, talker, trainer_for
from tests.support.preference import pairs, preference_trainer, ratings
from tests.support.stock import one_step_trainer

pytestmark = [pytest.mark.gpu, pytest.mark.many_steps]

TWO_MICRO_BATCHES = {"device": "cuda", "micro_batch_tokens": 0, "gradient_accumulation_steps": 2}
TWO_MICRO_BATCHES["per_device_train_batch_size"] = 2


def waits_in_a_step(trainer):
    """From the time at which the step has its examples, so without any sampling."""
    launches = Launches()

    class Counting(TrainerCallback):
        def on_step_begin(self, *_, **__):
            stack.enter_context(launches)

        def on_step_end(self, *_, **__):
            stack.close()

    trainer.add_callback(Counting())
    with ExitStack() as stack:
        trainer.train()
    return launches.waits


@pytest.mark.parametrize(
    ("stage", "keys", "expected"),
    [
        ("dpo", {}, 1),
        ("dpo", {"loss_type": "orpo"}, 1),
        ("rm", {}, 1),
        # These two first score the step's examples, for their baselines.
        ("dpo", {"loss_type": "kto_pair"}, 2),
        ("kto", {}, 2),
    ],
    ids=str,
)
def test_preference_tuning(stage, keys, expected, tmp_path):
    model, rows = tiny.model(), ratings() if stage == "kto" else pairs()
    if stage == "rm":
        model.config.num_labels = 1
        model = AutoModelForSequenceClassification.from_config(model.config)
    keys = keys | TWO_MICRO_BATCHES
    trainer = preference_trainer(model.cuda(), rows, tmp_path, stage, moves=False, **keys)
    assert waits_in_a_step(trainer) == expected


def test_grpo(tmp_path):
    keys = TWO_MICRO_BATCHES | {"beta": 0.1, "importance_sampling_level": "sequence"}
    assert waits_in_a_step(trainer_for(talker().cuda(), prompts(1), tmp_path, "grpo", **keys)) == 1


def test_distillation(tmp_path):
    teacher = save(tiny.model(), tmp_path / "teacher")
    keys = TWO_MICRO_BATCHES | {"teacher_model_name_or_path": teacher, "sft_loss_ratio": 0.5}
    trainer = trainer_for(talker().cuda(), conversations(), tmp_path / "out", "distill", **keys)
    trainer.criterion.objective.teacher.replaced_end = (1, 2)
    assert waits_in_a_step(trainer) == 1


def test_neftune(tmp_path):
    trainer = one_step_trainer(tiny.model().cuda(), ROWS, tmp_path, **TWO_MICRO_BATCHES)
    trainer.runner.noise_alpha, trainer.runner.sharing_blocked_by = 5.0, "NEFTune"
    assert waits_in_a_step(trainer) == 1


def test_recurrent_layers(tmp_path):
    model = tiny.model("lfm2").cuda()
    assert waits_in_a_step(one_step_trainer(model, ROWS, tmp_path, **TWO_MICRO_BATCHES)) == 1


def test_the_delta_rule_gives_fla_its_lengths_without_waiting(monkeypatch):
    def rule(query, *_, cu_seqlens, **__):
        given.append(cu_seqlens)
        return query, query.new_zeros(len(cu_seqlens) - 1)

    monkeypatch.setattr(recurrences, "has_fla", lambda device: True)
    layout, given = Layout(), []
    root = layout.add(4)
    layout.add(3, root), layout.add(2, root)
    inputs = [torch.ones(1, 9, device="cuda")] * 5
    with Launches() as launches:
        for layer in range(2):
            recurrences.GatedDeltaRule(layer, rule, rule, False).over_layout(inputs, layout)
    assert launches.waits == 0
    assert [each.tolist() for each in given] == [[0, 4], [0, 3, 5]] * 2
    assert given[0] is given[2] and given[1] is given[3]
