"""The kernels that inference puts on linear layers, against the layers' own forward functions."""

import pytest
import torch
from torch.nn import functional as F

from llm.inference import linear_kernels
from llm.inference.engine import Engine
from llm.modeling.tuners.qlora import BaseQuantization, GridLinear
from quantization.grid import Grid, QuantizedWeight
from tests.inference.test_engine import PROMPTS, replies, stock_reply, untied
from tests.support.stock import with_lora

INT4_KINDS = ["symmetric", "zero points", "activation order", "per channel"]


def int4_layer(kind, dtype, outputs=48, inputs=192):
    torch.manual_seed(0)
    if kind == "per channel":
        return BaseQuantization("weight_only_int4").pack(torch.nn.Linear(inputs, outputs), dtype)
    shape = (outputs, inputs // 32)
    zeros = torch.full(shape, 8) if kind == "symmetric" else torch.randint(16, shape)
    groups = torch.randperm(inputs) // 32 if kind == "activation order" else None
    levels = torch.randint(16, (outputs, inputs), dtype=torch.uint8)
    weight = QuantizedWeight(levels, torch.rand(shape) / 50, zeros.to(torch.uint8), groups)
    return GridLinear(weight, Grid(4, 32), None, dtype)


def check_int4_decoding(kind, dtype, device, monkeypatch):
    layer = int4_layer(kind, dtype).to(device)
    x = torch.randn(1, 3, layer.in_features).to(device, dtype)
    expected = F.linear(x.float(), layer.unpack(torch.float32), layer.bias)
    monkeypatch.setattr(layer, "unpack", None)
    with torch.no_grad():
        found = linear_kernels._Int4Forward(layer, dtype, pytest.fail)(x)
    assert found.dtype == dtype and found.shape == expected.shape
    assert (found - expected).norm() < (1e-5 if dtype == torch.float32 else 0.01) * expected.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", INT4_KINDS)
def test_a_4_bit_layer_decodes_without_unpacking(kind, dtype, monkeypatch):
    check_int4_decoding(kind, dtype, "cpu", monkeypatch)


@torch.no_grad()
@pytest.mark.parametrize("factor", [1, torch.nan])
def test_a_kernel_that_gives_another_result_is_not_used(factor, monkeypatch):
    monkeypatch.setattr(linear_kernels, "_fp32_matmul", lambda *_: lambda x: x[:, :48] * factor)
    layer, x, notes = int4_layer("symmetric", torch.float32), torch.randn(2, 192), []
    assert torch.equal(linear_kernels._Int4Forward(layer, x.dtype, notes.append)(x), layer(x))
    assert "unpacked for each token" in notes[0]


def test_a_quantized_model_is_unpacked_only_for_its_prompt(monkeypatch):
    mlp, unpacked = (model := untied()).model.layers[0].mlp, []
    layer = mlp.up_proj = BaseQuantization("weight_only_int4").pack(mlp.up_proj, torch.float32)
    expected, unpack = stock_reply(model, PROMPTS[0]), layer.unpack
    monkeypatch.setattr(layer, "unpack", lambda dtype: unpacked.append(dtype) or unpack(dtype))
    assert replies(model, PROMPTS[:1])[0][0].tokens == expected and len(unpacked) == 1


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch lacks oneDNN")
@pytest.mark.parametrize("copy_bytes", [0, 2**31])
def test_onednn_gives_stock_replies_and_leaves_the_model_as_it_was(copy_bytes, monkeypatch):
    monkeypatch.setattr(linear_kernels, "_MIN_FLOAT_WEIGHTS", 0)
    monkeypatch.setattr(linear_kernels, "_MAX_FLOAT_COPY_BYTES", copy_bytes)
    model = with_lora(untied("qwen2"))
    forwards = linear_kernels.linear_forwards(Engine.of(model, 1).runner, pytest.fail)
    assert forwards[model.lm_head].copies == bool(copy_bytes)
    found, _ = replies(model, PROMPTS[:2], max_new_tokens=6)
    assert not any("forward" in vars(module) for module in model.modules())
    assert [reply.tokens for reply in found] == [stock_reply(model, p, 6) for p in PROMPTS[:2]]
