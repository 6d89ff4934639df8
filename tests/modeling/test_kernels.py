"""The fused operations on their own, and the CUDA path against a stand-in for its kernel."""

from itertools import pairwise

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from llm.arguments import DataArgument, GenerateArgument, ModelArgument
from llm.data.chat.prompts import Prompt
from llm.families import ModelSpec
from llm.inference import Predictor
from llm.modeling import precision
from llm.modeling.attention import segments, selection, varlen
from llm.modeling.fusions.linear import FusedLora
from llm.modeling.ops.portable import TORCH_OPS
from llm.modeling.precision import Precision
from tests.inference.test_engine import ENDS, MODELS, PLAIN, PROMPTS, stock_reply
from tests.support import tiny
from tests.support.stock import (
    assert_same_step,
    gradients,
    one_step_trainer,
    padded,
    run_step,
    stock_step,
    with_lora,
)
from tests.support.tuning import METHODS, trainer_for

ROWS = tiny.token_rows()


def stand_in(query, key, value, plan, scale, window):
    """Flash attention in any dtype, with its rule that queries align to the last key."""
    cu_q, cu_k = plan.cu_seqlens_q, plan.cu_seqlens_k
    assert (plan.max_seqlen_q, plan.max_seqlen_k) == (cu_q.diff().max(), cu_k.diff().max())
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    outputs = []
    for (a, b), (c, d) in zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True):
        behind = torch.arange(a - b, 0)[:, None] - torch.arange(c - d, 0)
        hidden = (behind < 0) | (behind >= (window or len(key)))
        scores = torch.einsum("qhd,khd->hqk", query[a:b], key[c:d]) * scale
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        outputs.append(torch.einsum("hqk,khd->qhd", weights, value[c:d]))
    return torch.cat(outputs)


def replace_flash(monkeypatch, attend=stand_in):
    def backward(grad, inputs, results, *options):
        inputs = [x.detach().requires_grad_() for x in inputs]
        with torch.enable_grad():
            return torch.autograd.grad(attend(*inputs, *options), inputs, grad)

    monkeypatch.setattr(varlen, "flash_forward", lambda *args: (attend(*args), None, None))
    monkeypatch.setattr(varlen, "_flash_backward", backward)


def use_stand_in(runner, monkeypatch):
    assert runner.flat
    runner.use_varlen = True
    replace_flash(monkeypatch)
    monkeypatch.setattr(segments, "portable_attention", None)


@pytest.mark.parametrize("family", ["qwen2", "mistral", "gpt2"])
@pytest.mark.parametrize("size", [1, 8])
def test_gathered_keys_give_the_stock_step(family, size, tmp_path, monkeypatch):
    model = tiny.model(family)
    batching = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 8 // size}
    trainer = one_step_trainer(model, ROWS, tmp_path, {"pad_to_multiple_of": 16}, **batching)
    use_stand_in(trainer.runner, monkeypatch)
    assert_same_step(run_step(trainer), stock_step(model, ROWS))


@pytest.mark.parametrize("name", ["qwen2", "prefix"])
def test_prompts_take_the_kernel_beside_rows_that_are_running(name, monkeypatch):
    model = MODELS[name]()
    model.generation_config.eos_token_id = ENDS
    predictor = Predictor(model, PLAIN, GenerateArgument(max_new_tokens=20), batch_size=3)
    use_stand_in(predictor.engine.runner, monkeypatch)
    found = [reply.tokens for reply in predictor.complete([Prompt(row) for row in PROMPTS])]
    assert found == [stock_reply(model, row, eos_token_id=ENDS) for row in PROMPTS]


@pytest.mark.parametrize("method", ["prefix", "longlora"])
def test_prefixes_and_shifted_groups_take_the_kernel_too(method, model_dir, tmp_path, monkeypatch):
    def step(use_varlen):
        keys = METHODS[method] | {"recompute": True, "recompute_granularity": "core_attn"}
        trainer = trainer_for(model_dir, tmp_path / str(use_varlen), **keys)
        if use_varlen:
            use_stand_in(trainer.runner, monkeypatch)
        return run_step(trainer)

    portable = step(False)
    assert_same_step(step(True), portable)


def test_a_kernel_must_prove_itself(monkeypatch):
    def verdict():
        return selection.why_not_varlen(torch.device("cpu"), torch.bfloat16, 16)

    def without_window(*args):
        return stand_in(*args[:-1], None)

    assert "fails here" in verdict()  # the real one has no CPU version
    replace_flash(monkeypatch)
    assert verdict() is None
    replace_flash(monkeypatch, without_window)
    assert "differs" in verdict()


@pytest.mark.parametrize("capability", [80, 90])
def test_the_triton_kernels_compile_for_real_cards(capability, tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from llm.modeling.ops import triton_kernels

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    constants = {"SIGN": -1, "QUERY_HEADS": 14, "KEY_HEADS": 2, "HALF": 32, "IS_SILU": False}
    constants |= {"WIDTH": 4864, "ROWS": 32, "COLUMNS": 32}
    types = {"targets": "*i64", "losses": "*fp32", "scale": "fp32", "tokens": "i32", "count": "i32"}
    types |= dict.fromkeys(constants, "constexpr")
    for name in ("rotate", "gate_forward", "gate_backward", "cross_entropy"):
        kernel = getattr(triton_kernels, name)
        signature = {a: types.get(a, "i32" if "stride" in a else "*bf16") for a in kernel.arg_names}
        own = {key: value for key, value in constants.items() if key in signature}
        source = triton.compiler.ASTSource(kernel, signature, own)
        compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32))
        assert f"sm_{capability}" in compiled.asm["ptx"] and compiled.asm["cubin"]


def test_layers_with_one_input_may_differ_in_rank_scale_and_adapter(tmp_path):
    targets = ["q_proj", "v_proj", "gate_proj", "up_proj"]
    patterns = {"rank_pattern": {"v_proj": 2, "up_proj": 6}, "alpha_pattern": {"v_proj": 6}}
    model = with_lora(tiny.model("qwen2"), target_modules=targets, bias="all", **patterns)
    assert_same_step(run_step(one_step_trainer(model, ROWS, tmp_path)), stock_step(model, ROWS))
    model = with_lora(tiny.model("qwen2"), target_modules=targets, **patterns)
    assert_same_step(run_step(one_step_trainer(model, ROWS, tmp_path)), stock_step(model, ROWS))


def test_fused_lora_with_dropout_equals_peft():
    model = with_lora(tiny.model("qwen2"), lora_dropout=0.3).train()
    layer = model.get_decoder().layers[0].self_attn.q_proj
    x, slope = torch.randn(2, 9, 32, requires_grad=True), torch.randn(2, 9, 32)
    inputs = [x, *(weight for weight in layer.parameters() if weight.requires_grad)]

    def outcome(forward):
        torch.manual_seed(1)
        output = forward(x)
        return output, *torch.autograd.grad(output, inputs, slope)

    torch.testing.assert_close(
        outcome(FusedLora(ModelSpec(), ModelArgument(), TORCH_OPS).build(layer)[layer]),
        outcome(layer),
    )


def test_the_fused_gate_leaves_a_hook_its_say(tmp_path):
    model = with_lora(tiny.model())
    trainer = one_step_trainer(model, ROWS, tmp_path)
    first, second = (layer.mlp for layer in model.get_decoder().layers)
    for module in (first.down_proj, second.act_fn):
        module.register_forward_hook(lambda _, __, output: 2 * output)
    assert_same_step(run_step(trainer), stock_step(model, ROWS))


def test_a_disabled_adapter_is_not_applied(tmp_path):
    model = with_lora(tiny.model())
    trainer = one_step_trainer(model, ROWS, tmp_path)
    with model.disable_adapter():
        loss = trainer.evaluate(ROWS)["eval_loss"]
    assert loss == pytest.approx(tiny.model()(**padded(ROWS)).loss.item(), rel=1e-5)


def test_dropout_turns_sharing_off_in_training_alone(tmp_path):
    trainer = one_step_trainer(with_lora(tiny.model(), lora_dropout=0.1), ROWS, tmp_path)
    results = trainer.train().metrics
    assert results["train_computed_tokens"] == results["train_tokens"]
    assert any("Dropout" in fallback for fallback in trainer.fallbacks)
    assert trainer.runner.collator(DataArgument(), training=False).share


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "gpt2"])
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_bf16_stays_close_to_fp32(family, lora, tmp_path, monkeypatch):
    monkeypatch.setattr(precision, "has_native_bf16", lambda device: True)
    model = with_lora(tiny.model(family).bfloat16().float()) if lora else tiny.model(family)
    stock = stock_step(model, ROWS)
    for weight in model.parameters():
        weight.data = weight.data if weight.requires_grad else weight.data.bfloat16()
    batching = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8}
    trainer = one_step_trainer(model, ROWS, tmp_path, bf16=True, recompute=True, **batching)
    loss, found = run_step(trainer)
    assert trainer.runner.precision.compute == torch.bfloat16
    assert loss == pytest.approx(stock[0], rel=5e-3)
    ours, exact = (torch.cat([g.flatten() for g in each.values()]) for each in (found, stock[1]))
    assert ours.dtype == torch.float32 and (ours - exact).norm() < 0.05 * exact.norm()


def test_trained_experts_compute_in_bf16_too(tmp_path, monkeypatch):
    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if "grouped_mm" in function.name():
                dtypes.add(args[1].dtype)
            return function(*args, **kwargs or {})

    monkeypatch.setattr(precision, "has_native_bf16", lambda device: True)
    model, dtypes = tiny.model("mixtral"), set()
    model.set_experts_implementation("grouped_mm")
    stock, trainer = stock_step(model, ROWS), one_step_trainer(model, ROWS, tmp_path, bf16=True)
    (batch,) = trainer.get_train_dataloader().step(0).batches
    with Products():
        loss = trainer.training_step(model.train(), batch, len(batch.targets)).item()
    assert dtypes == {torch.bfloat16} and gradients(model).keys() == stock[1].keys()
    assert loss == pytest.approx(stock[0], rel=5e-3)


@pytest.mark.filterwarnings("ignore:Paged optimizers")
def test_a_paged_optimizer_resumes_into_its_own_buffers(job, monkeypatch):
    optimizer = pytest.importorskip("bitsandbytes").optim.optimizer.Optimizer8bit
    job.keys |= {"optim": "paged_adamw_8bit", "max_steps": 2, "save_steps": 1}
    job.run()
    unbroken, made, make = job.weights(), [], optimizer.get_state_buffer
    monkeypatch.setattr(optimizer, "get_state_buffer", lambda *a: made.append(a) or make(*a))
    job.run(resume_from_checkpoint=job.out / "checkpoint-1")
    assert made and job.weights() == unbroken


def test_fp16_finds_its_loss_scale_and_learns(job, monkeypatch):
    half = Precision(torch.float16, torch.float32, torch.float16)
    for module in ("llm.modeling.loading.builder", "llm.training.trainer"):
        monkeypatch.setattr(f"{module}.choose_precision", lambda *_: half)
    printed = job.run(fp16=True, lora=True, scale_loss=2**24, num_train_epochs=4, save_steps=12)
    losses = [log["loss"] for log in job.record()["history"] if log.get("loss")]
    assert "Step 1 overflowed" in printed and not job.record()["results"]["train_skipped_steps"]
    assert losses[-1] < losses[0] - 0.2
    unbroken = job.weights()
    resume = {"resume_from_checkpoint": job.out / "checkpoint-12"}
    job.run(fp16=True, lora=True, scale_loss=2**24, num_train_epochs=4, **resume)
    assert job.weights() == unbroken
