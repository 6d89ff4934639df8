"""What saves time on CUDA: Triton's kernels, joined micro-batches, and few launches and waits."""

import json
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import TrainerCallback

from llm.modeling.devices import send
from llm.modeling.ops.portable import TORCH_OPS
from llm.modeling.ops.selection import ModelSizes, triton_ops, wrong_operation
from llm.training import SFTTrainer
from tests.gpu.test_commands import error, is_ampere, on_host
from tests.objectives import test_repeated_targets
from tests.support import tiny
from tests.support.stock import assert_same_step, one_step_trainer, run_step, stock_step, with_lora

pytestmark = pytest.mark.gpu

CUDA = torch.device("cuda", 0)
ROWS = tiny.token_rows()
ONE_AT_A_TIME = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8}


@pytest.fixture
def kernels():
    if not is_ampere():
        pytest.skip("Triton needs an Ampere card or a later one")
    from llm.modeling.ops.cuda import TritonOps

    return TritonOps()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "sizes",
    [ModelSizes(14, 2, 64, 4864, 20_000, "silu"), ModelSizes(3, 1, 80, 1001, 8193, "gelu_tanh")],
    ids=["even", "odd"],
)
def test_triton_agrees_with_torch(sizes, dtype, kernels):
    assert wrong_operation(kernels, CUDA, dtype, sizes) is None


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_loss_kernel_takes_extreme_logits(kernels):
    logits, targets = 300 * torch.randn(5, 9000), torch.tensor([8999, 1, 0, 4, 5])
    logits[0, :8500], logits[3, 9], logits[4, 9] = -torch.inf, torch.nan, torch.inf
    exact = TORCH_OPS.cross_entropy(logits[:3].clone(), targets[:3], 1.0)
    found = kernels.cross_entropy(logits[:3].cuda(), targets[:3].cuda(), 1.0)
    torch.testing.assert_close(found, exact, check_device=False, atol=1e-3, rtol=1e-5)
    for row in (3, 4):  # the step must be skipped, as with torch's loss
        loss, _ = kernels.cross_entropy(logits[row, None].cuda(), targets[row, None].cuda(), 1.0)
        assert not loss.isfinite()


@pytest.mark.parametrize("fault", ["differs", "no C compiler"])
def test_a_kernel_that_fails_its_check_gives_way(fault, kernels, tmp_path, monkeypatch):
    def gate(self, activation, gate, up):
        if fault == "differs":
            return gate * up
        raise RuntimeError(fault)

    monkeypatch.setattr(type(kernels), "gate", gate)
    monkeypatch.setattr("llm.modeling.ops.selection.triton_ops", triton_ops.__wrapped__)
    model = tiny.model()
    expected = stock_step(model, ROWS)
    trainer = one_step_trainer(model.cuda(), ROWS, tmp_path, device="cuda")
    assert_same_step(on_host(run_step(trainer)), expected, tolerance=1e-4)
    record = json.loads((tmp_path / "run.json").read_text())
    assert record["execution"]["kernels"] == "torch"
    assert any(fault in fallback for fallback in record["fallbacks"])


def tensors_in(*trees):
    return [x for x in tree_leaves(trees) if isinstance(x, torch.Tensor)]


def makes_host_wait(name, args, kwargs, tensors):
    """For an operation on CUDA, whose inputs and results are `tensors`."""
    if name in ("_to_copy", "copy_"):
        is_queued = kwargs.get("non_blocking") or args[2:] == (True,)
        return any(x.is_cpu for x in tensors) and not is_queued
    if name in ("index", "index_put", "index_put_"):
        return any(x.is_cpu or x.dtype == torch.bool for x in tensors_in(args[1]))
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    if name == "lift_fresh":  # it follows the copy inside `torch.tensor`, which no mode sees
        return args[0].numel() > 0
    reads = ("_local_scalar_dense", "nonzero", "equal", "masked_select", "bincount")
    return name in reads or "unique" in name


class Launches(TorchDispatchMode):
    """Counts the operations that launch a kernel, and those that make the host wait."""

    def __init__(self):
        super().__init__()
        self.kernels, self.waits, self.is_paused = Counter(), 0, False

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result, name = operation(*args, **kwargs or {}), operation.overloadpacket.__name__
        tensors = tensors_in(args, kwargs, result)
        is_free = operation.is_view or "empty" in name or name == "_unsafe_view"
        if any(x.is_cuda for x in tensors) and not self.is_paused:
            if not is_free:
                self.kernels[name] += 1
            self.waits += makes_host_wait(name, args, kwargs or {}, tensors)
        return result

    def as_one(self, launch):
        """torch does not see a Triton kernel, but it does see the interpreter's copies."""

        def counted(*args, **kwargs):
            self.kernels["triton"] += 1
            self.is_paused = True
            try:
                return launch(*args, **kwargs)
            finally:
                self.is_paused = False

        return counted


@pytest.mark.parametrize(
    ("waits", "work"),
    [
        (0, lambda x: x + send(torch.tensor([1, 2]), CUDA)),
        (0, lambda x: x[x].repeat_interleave(x, output_size=1)),
        (1, lambda x: x.tolist()),
        (1, lambda x: max(*x)),
        (1, lambda x: torch.tensor([1, 2], device=CUDA)),
        (1, lambda x: x.new_tensor(1)),
        (1, lambda x: torch.ones(2).to(CUDA)),
        (1, lambda x: x.copy_(torch.ones(2))),
        (1, lambda x: x[[0, -1]]),
        (1, lambda x: x[x > 0]),
        (1, lambda x: x.repeat_interleave(x)),
    ],
)
def test_each_kind_of_wait_is_counted(waits, work):
    x = torch.arange(2, device=CUDA)
    with Launches() as launches:
        work(x)
    assert launches.waits == waits


def launches_in_a_step(layers, folder, monkeypatch, rows=ROWS):
    """Of `qwen/lora.json`'s batch and method."""
    from llm.modeling.ops import triton_kernels

    class Counting(TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.launches = Launches().__enter__()
            for name in ("rotate", "gate_forward", "gate_backward", "cross_entropy"):
                kernel = getattr(triton_kernels, name)
                monkeypatch.setattr(kernel, "run", self.launches.as_one(kernel.run))

        def on_step_end(self, *_, **__):
            self.launches.__exit__(None, None, None)
            monkeypatch.undo()

    model = tiny.model("qwen2", num_hidden_layers=layers, layer_types=None).bfloat16()
    keys = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": 2}
    trainer = one_step_trainer(
        with_lora(model).cuda(), rows, folder, device="cuda", bf16=True, **keys
    )
    trainer.add_callback(counting := Counting())
    trainer.train()
    return counting.launches


def test_a_lora_step_makes_few_launches_and_waits_once(kernels, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        small, large = (launches_in_a_step(n, tmp_path / str(n), patch) for n in (2, 3))
    layer = large.kernels - small.kernels
    step = small.kernels.total() + 22 * layer.total()
    print(f"{step} operations in a step of 24 layers, and {layer.total()} in each: {layer}")
    assert layer.total() <= 80 and step <= 3000
    assert large.waits == 1


def test_a_step_with_repeated_targets_waits_once(kernels, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        assert launches_in_a_step(1, tmp_path, patch, test_repeated_targets.ROWS).waits == 1


def micro_batches(trainer):
    class Counting(TrainerCallback):
        count = 1

        def on_substep_end(self, *_, **__):
            self.count += 1

    trainer.add_callback(counting := Counting())
    trainer.train()
    return counting.count


@pytest.mark.many_steps
def test_micro_batches_are_joined_unless_that_could_change_the_result(tmp_path):
    def count(name, model, **keys):
        keys |= ONE_AT_A_TIME | {"device": "cuda"}
        return micro_batches(one_step_trainer(model.cuda(), ROWS, tmp_path / name, **keys))

    assert count("plain", tiny.model()) == 1
    assert count("off", tiny.model(), micro_batch_tokens=0) == 8
    assert count("balanced", tiny.model("mixtral", output_router_logits=True)) == 8
    trainer = one_step_trainer(tiny.model().cuda(), ROWS, tmp_path, device="cuda", **ONE_AT_A_TIME)
    trainer.compute_loss = lambda *args, **keys: SFTTrainer.compute_loss(trainer, *args, **keys)
    assert micro_batches(trainer) == 8


@pytest.mark.many_steps
def test_the_token_budget_follows_free_memory_and_stays_on_resuming(job, monkeypatch):
    def budget(free, **keys):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free, 2**40))
        monkeypatch.setattr(torch.cuda, "memory_reserved", torch.cuda.memory_allocated)
        job.run(device="cuda", max_steps=2, save_steps=1, **keys)
        return job.record()["execution"]["micro_batch_tokens"]

    first = budget(2**30 + 2**23)
    assert 0 < first < 8192
    assert budget(2**36, resume_from_checkpoint=job.out / "checkpoint-1") == first
    assert budget(2**36, overwrite_output_dir=True) == 8192
    assert budget(2**29, overwrite_output_dir=True) == 0


def test_a_joined_step_that_outgrows_the_card_is_split_again(tmp_path):
    if "Simulated" in torch.cuda.get_device_name():
        pytest.skip("the simulated card has no memory to run out of")
    rows = [{"input_ids": [n + 3] * 1000, "labels": [n + 3] * 1000} for n in range(8)]
    model = tiny.model(intermediate_size=16_384, num_hidden_layers=8).cuda()
    keys = ONE_AT_A_TIME | {"device": "cuda"}
    apart = run_step(one_step_trainer(model, rows, tmp_path / "a", micro_batch_tokens=0, **keys))
    torch.cuda.empty_cache()
    # One row needs about 1 GiB, and the card's free memory does not show this cap.
    torch.cuda.set_per_process_memory_fraction(4 * 2**30 / torch.cuda.mem_get_info()[1])
    try:
        found = run_step(trainer := one_step_trainer(model, rows, tmp_path / "b", **keys))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert any("split further" in fallback for fallback in trainer.fallbacks)
    assert found[0] == pytest.approx(apart[0], rel=1e-5) and error(found[1], apart[1]) < 1e-3
