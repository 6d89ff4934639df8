"""A new objective needs only its class and a row in `STAGES`."""

import pytest
import torch
from torch.nn import functional as F

from llm.arguments.stages import STAGES, Stage
from llm.modeling import lm_head
from llm.objectives import Objective
from tests.support import tiny
from tests.support.stock import (
    assert_same_step,
    gradients,
    one_step_trainer,
    padded,
    run_step,
    with_lora,
)


class Focal(Objective):
    """Focal loss, plus a penalty on the logits' log-sum-exp."""

    def loss(self, outputs, batch):
        logprobs = outputs.token_logprobs()
        penalty = outputs.chunked(lambda logits: logits.logsumexp(-1) ** 2).sum()
        return -((1 - logprobs.exp()) ** 2 * logprobs).sum() + 0.1 * penalty, {"z_loss": penalty}


@pytest.mark.parametrize("keys", [{}, {"fast_path": False}, {"lora": True}], ids=str)
def test_a_new_objective_equals_its_formula_on_the_stock_model(keys, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(STAGES, "sft", Stage(f"{__name__}:Focal"))
    monkeypatch.setattr(lm_head, "CPU_CHUNK", 7 * tiny.VOCABULARY)
    rows, model = tiny.token_rows(), tiny.model()
    model = with_lora(model) if "lora" in keys else model

    inputs = padded(rows)
    labels = inputs.pop("labels")[:, 1:]
    logits = model(**inputs).logits[:, :-1][labels != -100]
    nll = F.cross_entropy(logits, labels[labels != -100], reduction="none")
    penalty = (logits.logsumexp(-1) ** 2).mean()
    (loss := ((1 - torch.exp(-nll)) ** 2 * nll).mean() + 0.1 * penalty).backward()
    expected = loss.item(), gradients(model)

    batching = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    fast = keys.get("fast_path", True)
    trainer = one_step_trainer(model, rows, tmp_path, logging_steps=1, fast_path=fast, **batching)
    assert_same_step(run_step(trainer), expected)
    assert trainer.state.log_history[0]["z_loss"] == pytest.approx(penalty.item(), rel=1e-5)
    scores = trainer.evaluate(rows)
    assert scores["eval_loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert scores["eval_z_loss"] == pytest.approx(penalty.item(), rel=1e-5)
    assert capsys.readouterr().out.count(f"  z_loss {penalty.item():.4g}  ") == 2
