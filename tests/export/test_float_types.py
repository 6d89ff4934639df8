"""FP8, NVFP4 and MXFP4, against compressed-tensors and transformers."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from quantization.float_grid import float_grid
from tests.support import tiny
from tests.support.quant_job import distance, load

pytest.importorskip("compressed_tensors")

BLOCKS = {"hidden_size": 128, "intermediate_size": 256, "num_key_value_heads": 4}
PRESETS = {"fp8": "FP8_DYNAMIC", "fp8_block": "FP8_BLOCK", "nvfp4": "NVFP4", "mxfp4": "MXFP4"}


@pytest.mark.parametrize("name", PRESETS)
def test_inputs_are_rounded_as_compressed_tensors_rounds_them(name):
    from compressed_tensors.quantization import QuantizationStatus, preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import forward_quantize

    x = torch.randn(2, 9, 256, generator=torch.Generator().manual_seed(0)) ** 3
    layer, scale = torch.nn.Linear(256, 1), torch.tensor([16.0]) if name == "nvfp4" else None
    layer.quantization_status, layer.input_global_scale = QuantizationStatus.FROZEN, scale
    args = preset_name_to_scheme(PRESETS[name], ["Linear"]).input_activations
    theirs = forward_quantize(layer, x, "input", args)
    torch.testing.assert_close(float_grid(name).round_inputs(x, scale), theirs)


@pytest.mark.parametrize(
    ("quant_type", "keys", "most"),
    [
        ("fp8", {"auto_clip": True}, 0.25),
        ("fp8_block", {"do_awq": True, "do_gptq": True}, 0.25),
        ("nvfp4", {"dataset_name_or_path": None, "max_samples": None}, 0.7),
        ("nvfp4a16", {"do_gptq": True, "auto_clip": True}, 0.6),
        ("mxfp4", {}, 0.8),
        ("mxfp4a16", {"do_awq": True}, 0.7),
    ],
)
def test_transformers_and_sculler_open_it_alike(quant_type, keys, most, quant):
    model = quant.use(tiny.model(**BLOCKS, num_hidden_layers=1))
    folder = quant.export(do_ptq=True, quant_type=quant_type, **keys)
    theirs, ours = AutoModelForCausalLM.from_pretrained(folder), load(folder)
    if "fp4" in quant_type:  # it unpacks them to bf16, whatever the model's dtype
        theirs.register_forward_pre_hook(lambda model, args: torch.nn.Module.float(model) and None)
    assert distance(ours, theirs) < 1e-5
    assert distance(ours, load(folder, dequantize=True)) < 1e-5
    assert 0 < distance(ours, model) < most


def test_layers_that_vllm_joins_share_their_global_scales(quant):
    quant.use(tiny.model("stablelm", **BLOCKS))  # it has no mapping of its layers
    tensors = load_file(quant.export(do_ptq=True, quant_type="nvfp4") / "model.safetensors")
    assert quant.record()["quantization"]["float_type"] == "nvfp4"
    for field in ("weight_global_scale", "input_global_scale"):
        q, k, v = (tensors[f"model.layers.1.self_attn.{x}_proj.{field}"] for x in "qkv")
        assert q == k == v


def test_only_a_few_narrow_layers_may_stay_float(quant):
    assert "Use fp8, which fits any shape" in quant.run(2, do_ptq=True, quant_type="fp8_block")
    heads = {"head_dim": 64, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
    quant.use(tiny.model("qwen3_5_text", **BLOCKS, **heads))
    quant.export(do_ptq=True, quant_type="fp8_block")
    inner = [name for name in quant.record()["quantization"]["left_float"] if "_proj" in name]
    assert sorted(name.rpartition(".")[2] for name in inner) == ["in_proj_a", "in_proj_b"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"group_size": 32}, "has groups of its own"),
        ({"symmetric": False}, "has no zero points"),
        ({"export_format": "gptq"}, "cannot hold nvfp4"),
    ],
)
def test_keys_of_integer_grids_are_refused(keys, message, quant):
    assert message in quant.run(2, do_ptq=True, quant_type="nvfp4", **keys)
