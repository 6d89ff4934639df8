"""Every listed family keeps the fast path in 16 bits, and flash attention handles the new ones."""

from types import SimpleNamespace

import pytest
import torch
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward

from llm.data.batching.layout import Layout
from llm.families.table import MODEL_SPECS
from llm.modeling.attention.varlen import varlen_attention
from llm.modeling.precision import Precision
from llm.modeling.runner import Runner
from llm.modeling.startup_check import check_fast_path
from tests.gpu.test_commands import error, is_ampere
from tests.inference.test_engine import PROMPTS, replies, stock_reply
from tests.modeling.test_hybrid_families import untied
from tests.support import tiny
from tests.support.stock import one_step_trainer, run_step, stock_step

pytestmark = pytest.mark.gpu

CUDA = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def needs_bf16():
    if not is_ampere():
        pytest.skip("bf16 and flash attention need an Ampere card or a later one")


def runner_for(family, **changes):
    model = tiny.model(family, **changes).to(CUDA)
    return Runner(model, Precision(torch.bfloat16, torch.float32, torch.bfloat16))


@pytest.mark.parametrize("family", MODEL_SPECS)
def test_no_listed_family_falls_back_in_bf16(family):
    runner = runner_for(family)
    result = check_fast_path(runner)
    assert result.status == "passed", result.detail
    if family not in ("bloom", "gemma2"):  # one has padded batches, the other a soft cap
        assert runner.describe()["attention"] == "varlen" and not runner.fallbacks


@pytest.mark.parametrize("window", [None, 5])
def test_flash_attention_with_sinks_has_the_gradients_of_the_models_own(window):
    torch.manual_seed(0)
    layout = Layout()
    layout.add(11, layout.add(9))
    shapes = ((20, 4, 16), (20, 2, 16), (20, 2, 16), (4,))
    inputs = [torch.randn(shape).bfloat16().float().requires_grad_() for shape in shapes]
    seen = torch.ones(20, 20).tril().triu(1 - (window or 20))
    module = SimpleNamespace(sinks=inputs[3], num_key_value_groups=2, training=False)
    by_head = (x.transpose(0, 1)[None] for x in inputs[:3])
    exact = eager_attention_forward(module, *by_head, seen.log(), 0.25)[0][0]
    on_card = [x.to(CUDA, torch.bfloat16) for x in inputs]
    found = varlen_attention(*on_card[:3], layout, 0.25, window, on_card[3]).cpu().float()
    results = ((x, *torch.autograd.grad(x.square().sum(), inputs)) for x in (found, exact))
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).norm() < 0.02 * theirs.norm()


def test_only_layers_with_wide_heads_do_without_flash_attention():
    runner = runner_for("gemma4_text", global_head_dim=512)
    assert runner.use_varlen and "heads of over 256" in runner.fallbacks[0]
    assert check_fast_path(runner).status == "passed"


@pytest.mark.parametrize("family", ["qwen3_5_text", "gpt_oss", "nemotron_h"])
def test_a_step_and_replies_on_cuda_are_those_of_the_cpu(family, tmp_path):
    model, rows = untied(family), tiny.token_rows()
    stock = stock_step(model, rows)
    expected = [stock_reply(model, prompt, 4) for prompt in PROMPTS[:4]]
    found, _ = replies(model.to(CUDA), PROMPTS[:4], max_new_tokens=4)
    assert [reply.tokens for reply in found] == expected
    batching = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    trainer = one_step_trainer(model, rows, tmp_path, device="gpu", bf16=True, **batching)
    assert error(run_step(trainer)[1], stock[1]) < 0.1
