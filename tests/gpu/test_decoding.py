"""Decoding on CUDA: few launches in a step, and 4-bit layers that stay packed."""

import pytest
import torch
from torch.nn import functional as F

from llm.inference.engine import Engine
from llm.inference.requests import BASE_MODEL, SamplingParams
from tests.gpu.test_commands import is_ampere
from tests.gpu.test_speedups import Launches
from tests.inference.test_engine import PLAIN, PROMPTS, untied
from tests.inference.test_linear_kernels import INT4_KINDS, check_int4_decoding
from tests.support.stock import with_lora

pytestmark = pytest.mark.gpu

ATTENTION = "scaled_dot_product_attention"


@pytest.fixture(autouse=True)
def ampere():
    if not is_ampere():
        pytest.skip("these kernels need an Ampere card or a later one")


@pytest.mark.parametrize("kind", INT4_KINDS)
def test_a_4_bit_layer_decodes_without_unpacking(kind, monkeypatch):
    check_int4_decoding(kind, torch.bfloat16, "cuda", monkeypatch)


def launches_in_a_step(layers, adapters, monkeypatch):
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    model = untied(num_hidden_layers=layers).to(torch.bfloat16)
    model = with_lora(model) if any(adapters) else model
    engine = Engine.of(model.cuda(), 8, tokenizer=PLAIN)
    for number, adapter in enumerate(adapters):
        params = SamplingParams(temperature=0, ignore_eos=True, adapter=adapter)
        engine.add_request(number, PROMPTS[number][number:][:9], params)
    engine.step()
    with monkeypatch.context() as patch, Launches() as launches:
        for kind in (InterpretedFunction, JITFunction):
            patch.setattr(kind, "run", launches.as_one(kind.run))
        # One kernel on a real card, and plain operations on the simulated one.
        patch.setattr(F, ATTENTION, launches.as_one(getattr(F, ATTENTION)))
        engine.step()
    return launches


@pytest.mark.parametrize(
    ("adapters", "most"), [([None] * 4, 18), (["default", BASE_MODEL] * 2, 46)], ids=str
)
def test_a_decoding_step_makes_few_launches_and_waits_once(adapters, most, monkeypatch):
    shallow, deep = (launches_in_a_step(layers, adapters, monkeypatch) for layers in (1, 2))
    assert deep.kernels.total() - shallow.kernels.total() <= most
    assert deep.waits <= 1
