"""Each claimed saving, counted in operations or bytes."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from llm.modeling import lm_head
from tests.support import tiny
from tests.support.stock import assert_same_step, one_step_trainer, run_step, stock_step, with_lora

ROWS = tiny.token_rows(common=200)


class Watch(TorchDispatchMode):
    """Counts operations, and notes the most logits that any one of them makes."""

    operations = logit_rows = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.operations += not function.is_view
        if "log_softmax" in function.name():
            self.logit_rows = max(self.logit_rows, len(result))
        return result


def computed_tokens(folder, **arguments):
    trainer = one_step_trainer(tiny.model(), ROWS, folder, **arguments)
    return trainer.train().metrics["train_computed_tokens"]


def saved_bytes(trainer):
    storages = {}

    def keep(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        trainer.train()
    return sum(storage.nbytes() for storage in storages.values())


def test_a_prefix_is_computed_once_and_padding_never(tmp_path):
    lengths = [len(row["input_ids"]) for row in ROWS]
    assert computed_tokens(tmp_path, fast_path=False) == 8 * max(lengths)
    one_at_a_time = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8}
    assert computed_tokens(tmp_path, **one_at_a_time) == sum(lengths) - 7 * 200
    # In one batch, the four rows with a longer prefix share that too, and the repeated row is free.
    assert computed_tokens(tmp_path) == sum(lengths[:7]) - 6 * 200 - 2 * 35


def test_the_fast_path_does_a_fraction_of_the_arithmetic(tmp_path):
    flops = {}
    for fast in (True, False):
        trainer = one_step_trainer(with_lora(tiny.model()), ROWS, tmp_path, fast_path=fast)
        with FlopCounterMode(display=False) as counter:
            trainer.train()
        flops[fast] = counter.get_total_flops()
    assert flops[True] < 0.2 * flops[False]


def test_logits_exist_a_chunk_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(lm_head, "CPU_CHUNK", 20 * tiny.VOCABULARY)
    trainer = one_step_trainer(tiny.model(), ROWS, tmp_path)
    with Watch() as watch:
        trainer.train()
        trainer.evaluate(ROWS * 5)
    assert watch.logit_rows == 20


def test_fused_layers_run_fewer_operations_and_save_less(tmp_path):
    def trainer(without=None):
        built = one_step_trainer(with_lora(tiny.model()), ROWS, tmp_path)
        forwards = built.runner._forwards.items()
        built.runner._forwards = {m: f for m, f in forwards if type(m).__name__ != without}
        return built

    operations = {}
    for without in (None, "Linear"):
        built = trainer(without)
        with Watch() as watch:
            built.train()
        operations[without] = watch.operations
    assert operations[None] < operations["Linear"]

    full, unfused = (one_step_trainer(tiny.model(), ROWS, tmp_path) for _ in range(2))
    unfused.runner._forwards = {}
    assert saved_bytes(full) < 0.85 * saved_bytes(unfused)
    assert saved_bytes(trainer()) < 0.9 * saved_bytes(trainer("LlamaMLP"))


def test_recompute_saves_activations(tmp_path):
    plain, recomputed = (
        saved_bytes(one_step_trainer(with_lora(tiny.model()), ROWS, tmp_path, recompute=on))
        for on in (False, True)
    )
    assert recomputed < 0.6 * plain


def test_a_long_row_gets_a_micro_batch_of_its_own(tmp_path):
    rows = [
        {"input_ids": [n] * size, "labels": [n] * size} for n, size in enumerate([90, *[9] * 7])
    ]
    batching = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    step = one_step_trainer(tiny.model(), rows, tmp_path, **batching).get_train_dataloader().step(0)
    assert [batch.tokens for batch in step.batches] == [90, 63]


@pytest.mark.parametrize(
    ("budget", "expected"),
    [(0, [90, *[9] * 7]), (30, [90, 27, 18, 18]), (100, [90, 63]), (200, [153]), (None, [90, 63])],
)
def test_micro_batches_are_joined_up_to_a_token_budget(budget, expected, tmp_path):
    rows = [
        {"input_ids": [n] * size, "labels": [n] * size} for n, size in enumerate([90, *[9] * 7], 1)
    ]
    batching = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8}
    trainer = one_step_trainer(tiny.model(), rows, tmp_path, micro_batch_tokens=budget, **batching)
    sizes, loss = [], trainer.criterion.loss
    trainer.criterion.loss = lambda batch, scale: sizes.append(batch.tokens) or loss(batch, scale)
    assert_same_step(run_step(trainer), stock_step(tiny.model(), rows))
    assert sizes == expected


def test_a_cpu_joins_up_to_the_largest_micro_batch_that_the_run_has_anyway(tmp_path):
    def budget(sizes, earlier=None, token=None, **keys):
        texts = [[token or number] * size for number, size in enumerate(sizes, 1)]
        rows = [{"input_ids": text, "labels": text} for text in texts]
        keys = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2} | keys
        trainer = one_step_trainer(tiny.model(), rows, tmp_path, **keys)
        return trainer.choose_token_budget(trainer.get_train_dataloader(), earlier)

    assert budget([30, 20, 15, 10]) == 40
    assert budget([1500] * 4) == 2048
    one_long = {"sizes": [10] * 15 + [90], "per_device_train_batch_size": 1}
    assert {budget(**one_long, seed=seed) for seed in range(3)} == {90}  # in any step
    assert budget([200] * 4, token=7) == 200  # a common prefix counts once
    assert budget([30, 20], gradient_accumulation_steps=1) == 0
    # A resumed run divides its steps as before, unless that was on a device with more room.
    assert [budget([30, 20, 15, 10], earlier) for earlier in (0, 35, 8192)] == [0, 35, 40]


def test_a_token_budget_that_would_change_the_loss_is_not_applied(tmp_path):
    model = tiny.model("mixtral", output_router_logits=True)
    trainer = one_step_trainer(model, ROWS, tmp_path, micro_batch_tokens=4096)
    trainer.train()
    assert not trainer.token_budget and "balancing loss" in trainer.fallbacks[-1]


def test_a_step_that_runs_out_of_memory_starts_again_in_smaller_parts(tmp_path):
    def trainer(room):
        def loss_within(batch, expected):
            loss = real(batch, expected)
            if batch.examples > room:
                loss.backward()  # gradients that must not stay
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return loss

        built = one_step_trainer(tiny.model(), ROWS, tmp_path)
        real, built.criterion.loss = built.criterion.loss, loss_within
        return built

    assert_same_step(run_step(small := trainer(2)), stock_step(tiny.model(), ROWS))
    assert any("split further" in fallback for fallback in small.fallbacks)
    with pytest.raises(torch.OutOfMemoryError):
        trainer(0).train()


def test_the_last_mlp_runs_only_on_tokens_whose_logits_are_read(tmp_path):
    model, tokens = tiny.model(), {}
    expected = stock_step(model, ROWS)
    trainer = one_step_trainer(model, ROWS, tmp_path)
    for layer in model.get_decoder().layers:
        layer.mlp.act_fn.register_forward_hook(
            lambda act, _, output: tokens.update({act: max(tokens.get(act, 0), output.shape[1])})
        )
    assert_same_step(run_step(trainer), expected)
    *earlier, last = tokens.values()
    assert last == sum(label != -100 for row in ROWS for label in row["labels"][1:]) < min(earlier)


def test_a_hook_on_the_last_layer_sees_every_tokens_own_state(tmp_path):
    model, outputs = tiny.model(), []
    model.get_decoder().layers[-1].register_forward_hook(lambda *call: outputs.append(call[-1]))
    stock_step(model, ROWS[:1])
    run_step(one_step_trainer(model, ROWS[:1], tmp_path))
    expected, *others = (output for output in outputs if output.shape == outputs[0].shape)
    torch.testing.assert_close(others[0], expected)
