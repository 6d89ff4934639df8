"""QLoRA's layers: their values, their size, and how they load."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from llm.errors import InputError
from llm.families.table import MODEL_SPECS
from llm.modeling.tuners.qlora import BaseQuantization, QuantizedLinear
from tests.modeling.test_gradient_checkpointing import JOINED, saved_bytes
from tests.support import tiny
from tests.support.stock import assert_same_step, run_step, stock_step, with_lora
from tests.support.tuning import QLORA_FORMATS, logits, rounded, save_base, trained, trainer_for

STILL = {"learning_rate": 0, "max_grad_norm": 0, "overwrite_output_dir": True}


def uneven_layer(height, width):
    layer = torch.nn.Linear(width, height)
    layer.weight.data *= torch.logspace(-2, 0, height)[:, None]
    return layer


@pytest.mark.parametrize("shape", [(48, 32), (32, 48), (64, 576), (7, 33)], ids=str)
@pytest.mark.parametrize("size", [32, 64, 256])
@pytest.mark.parametrize("algo", ["nf4", "fp4"])
def test_blocks_unpack_right_even_where_they_span_rows(algo, size, shape):
    bnb = pytest.importorskip("bitsandbytes.functional")
    layer = uneven_layer(*shape)
    packed, state = bnb.quantize_4bit(layer.weight.data, blocksize=size, quant_type=algo)
    codes = torch.cat([packed >> 4, packed & 15], 1).flatten()[: layer.weight.numel()].long()
    expected = state.code[codes] * state.absmax.repeat_interleave(size)[: len(codes)]
    ours = BaseQuantization(algo, size).pack(layer, torch.float32)
    torch.testing.assert_close(ours.weight, expected.view(shape), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("bits", [8, 4])
def test_weight_only_is_rounding_by_channel(bits):
    layer = uneven_layer(9, 33)
    layer.weight.data[4] = 0
    ours = BaseQuantization(f"weight_only_int{bits}").pack(layer, torch.float32)
    assert torch.equal(ours.weight, rounded(layer.weight.data, bits).nan_to_num())


@pytest.mark.parametrize(
    ("packing", "bits"),
    [
        (BaseQuantization("nf4"), 4.5),
        (BaseQuantization("nf4", 128), 4.25),
        (BaseQuantization("nf4", 64, True), 4.127),
        (BaseQuantization("weight_only_int8"), 8.125),
        (BaseQuantization("weight_only_int4"), 4.125),
    ],
    ids=str,
)
def test_bits_for_each_weight(packing, bits):
    if packing.weight_quantize_algo == "nf4":
        pytest.importorskip("bitsandbytes")
    packed = packing.pack(torch.nn.Linear(256, 256, bias=False), torch.float32)
    assert 8 * sum(p.nbytes for p in packed.parameters()) / 256**2 == pytest.approx(bits, abs=0.001)


@pytest.mark.parametrize(
    "family", [name for name in tiny.CONFIGS if name not in ("mixtral", "qwen3_moe")]
)
def test_each_family_loads_packed_and_trains_as_its_unpacked_copy(family, tmp_path):
    base = save_base(tmp_path / "base", family)
    keys = QLORA_FORMATS["nf4"] | (JOINED if family in MODEL_SPECS else {})
    trainer = trainer_for(
        base, tmp_path / "out", lora=True, lora_rank=4, lora_alpha=12, **keys, **STILL
    )
    stock = with_lora(tiny.model(family))
    for name, layer in trainer.model.named_modules():
        if isinstance(layer, QuantizedLinear):
            weight = stock.get_submodule(name).weight
            unpacked = layer.weight.T if family == "gpt2" else layer.weight
            assert 0.01 < (unpacked - weight).norm() / weight.norm() < 0.12
            weight.data = unpacked
    trainer.model.load_state_dict(
        {k: v for k, v in stock.state_dict().items() if "lora_" in k}, False
    )
    assert_same_step(run_step(trainer), stock_step(stock, tiny.token_rows()))


@pytest.mark.parametrize("keys", [{}, {"lora_target": "q_proj"}, JOINED], ids=str)
def test_no_unpacked_weight_is_kept_for_the_backward_pass(keys, model_dir, tmp_path):
    plain, packed = (
        trainer_for(model_dir, tmp_path, lora=True, **keys, **packing)
        for packing in ({}, QLORA_FORMATS["int4"])
    )
    assert saved_bytes(packed) <= saved_bytes(plain)


def test_an_adapter_remembers_its_packing(model_dir, tmp_path):
    first = trained(model_dir, tmp_path / "a", lora=True, **QLORA_FORMATS["fp4"])
    record = json.loads((tmp_path / "a/run.json").read_text())["model"]
    assert record["parameters"] - record["trainable_parameters"] == tiny.model().num_parameters()
    again = trainer_for(model_dir, tmp_path / "b", lora_path=tmp_path / "a")
    assert torch.equal(logits(again.model), logits(first.model)) and not again.fallbacks
    other = trainer_for(
        model_dir, tmp_path / "b", lora_path=tmp_path / "a", weight_quantize_algo="none"
    )
    assert "trained on another base" in str(other.fallbacks)
    assert not torch.allclose(logits(other.model), logits(first.model))
    for text, fault in (('{"version": 2}', "newer Sculler"), ('{"version": 1', "is damaged")):
        (tmp_path / "a/base_changes.json").write_text(text)
        with pytest.raises(InputError, match=fault):
            trainer_for(model_dir, tmp_path / "b", lora_path=tmp_path / "a")


def test_a_packed_model_can_be_scored_without_an_adapter(job):
    losses = []
    for packing in ({}, QLORA_FORMATS["int4"]):
        job.run(do_train=False, do_eval=True, overwrite_output_dir=True, **packing)
        losses.append(job.record()["results"]["eval_loss"])
    assert losses[0] != losses[1] == pytest.approx(losses[0], rel=0.02)


def test_a_broken_base_is_refused(job, tmp_path):
    base = save_base(tmp_path / "base", "qwen2")
    weights, keys = (
        load_file(file := base / "model.safetensors"),
        QLORA_FORMATS["int8"] | {"lora": True},
    )
    weights, name = {k: v.clone() for k, v in weights.items()}, "model.layers.1.mlp.up_proj.weight"
    save_file(weights | {name: weights[name][1:]}, file)
    assert f"{name} does not have the shape" in job.run(2, model_name_or_path=base, **keys)
    save_file({k: v for k, v in weights.items() if k != name}, file)
    assert f"such as {name}" in job.run(2, model_name_or_path=base, **keys)
    file.write_bytes(file.read_bytes()[:-9])
    assert "Cannot load model_name_or_path" in job.run(2, model_name_or_path=base, **keys)


def test_a_users_own_bitsandbytes_model_trains(tmp_path):
    pytest.importorskip("bitsandbytes")
    from transformers import BitsAndBytesConfig

    from tests.support.stock import one_step_trainer

    base = save_base(tmp_path / "base", hidden_size=64, intermediate_size=64)
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = with_lora(AutoModelForCausalLM.from_pretrained(base, quantization_config=config))
    stock = stock_step(model, tiny.token_rows())
    trainer = one_step_trainer(model, tiny.token_rows(), tmp_path / "out")
    trainer.evaluate(tiny.token_rows())  # on some CPUs, bitsandbytes would repack the weights here
    assert_same_step(run_step(trainer), stock)
