"""The stages after supervised tuning on CUDA, against their results on the CPU."""

import pytest

from tests.conftest import ROOT
from tests.gpu.test_commands import losses
from tests.support import tiny
from tests.support.post_training import conversations, prompts, save, talker, trainer_for
from tests.support.preference import moved
from tests.support.stock import with_lora

pytestmark = [pytest.mark.gpu, pytest.mark.many_steps]


@pytest.mark.parametrize("stage", ["dpo", "kto", "rm"])
def test_preference_tuning_follows_the_cpu(stage, job, tmp_path):
    job.keys |= {"stage": stage, "lora": True, "max_steps": 2, "max_samples": 8}
    job.keys["dataset_name_or_path"] = ROOT / "llm/samples/preferences/train.json"
    job.run(output_dir=tmp_path / "cpu")
    job.run(device="cuda", bf16=True)
    assert losses(job.record()) == pytest.approx(losses(job.record(tmp_path / "cpu")), abs=0.03)


@pytest.mark.parametrize(("stage", "lmbda"), [("distill", 0), ("distill", 1), ("grpo", None)])
def test_distillation_and_grpo_take_the_step_that_they_take_on_a_cpu(stage, lmbda, tmp_path):
    """In fp32, so that both sample the same replies."""
    teacher = save(moved(tiny.model()), tmp_path / "teacher")
    keys = {"lmbda": lmbda, "teacher_model_name_or_path": teacher}
    rows, keys = (prompts(), {"beta": 0.1}) if stage == "grpo" else (conversations(), keys)

    def first_log(device):
        model = with_lora(talker()).to(device)
        trainer = trainer_for(model, rows, tmp_path / device, stage, device=device, **keys)
        trainer.train()
        return [trainer.state.log_history[0][key] for key in ("loss", "grad_norm")]

    expected = first_log("cpu")
    assert expected[1] > 0 and first_log("cuda") == pytest.approx(expected, rel=1e-3, abs=1e-5)
