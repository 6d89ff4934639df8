"""A step that runs out of memory starts again with all that the failed attempt took."""

import pytest
import torch

from llm.training.loop import TrainingLoop
from tests.support import tiny
from tests.support.memory import Allocations
from tests.support.stock import one_step_trainer, with_lora

ROWS = [{"input_ids": [3] * 300 + [n] * 4, "labels": [-100] * 300 + [n] * 4} for n in range(4, 8)]


def forward_hook(part):
    return lambda layer, fail: layer.get_submodule(part).register_forward_pre_hook(fail)


def backward_hook(layer, fail):
    """Fails while the queries' norm is still in autograd's queue."""

    def watch(module, inputs, output):
        output.register_hook(fail)

    return layer.self_attn.k_norm.register_forward_hook(watch)


@pytest.mark.parametrize(
    ("hook", "recompute"),
    [
        pytest.param(forward_hook("self_attn.q_norm"), False, id="between the queries and keys"),
        pytest.param(forward_hook("input_layernorm"), True, id="in a recomputed shared prefix"),
        pytest.param(backward_hook, False, id="in the backward pass"),
    ],
)
def test_a_failed_attempt_leaves_no_tensor_behind(hook, recompute, tmp_path, monkeypatch):
    model, allocations, held = with_lora(tiny.model("qwen3")), Allocations(), []
    keys = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    trainer = one_step_trainer(model, ROWS, tmp_path, recompute=recompute, **keys)
    accumulate = TrainingLoop._accumulate

    def fail(*_):
        raise torch.OutOfMemoryError("Out of memory.")

    def attempt(self, step, count):
        held.append(allocations.live)
        if len(held) > 1:
            return accumulate(self, step, count)
        assert step.shared_prefix
        with hook(model.get_decoder().layers[-1], fail), allocations:
            return accumulate(self, step, count)

    monkeypatch.setattr(TrainingLoop, "_accumulate", attempt)
    trainer.train()
    assert allocations.peak > 100_000 and held == [0, 0]
