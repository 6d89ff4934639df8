"""Checkpoints in bitsandbytes' 4 bits and in MXFP4, compared with transformers' own reading."""

import json

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Mxfp4Config

from llm.modeling.tuners.qlora import BlockwiseLinear
from tests.support import tiny
from tests.support.model_sweep import Trial, assert_close
from tests.support.quant_job import load
from tests.support.tiny_configs import tiny_model


def in_4_bits(folder, family, kind, is_nested):
    """Saved by transformers. Returns the trial, whose base is that, and its dequantized model."""
    pytest.importorskip("bitsandbytes")
    trial = Trial(tiny_model(family, intermediate_size=128, n_inner=128), folder)
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=is_nested
    )
    model = AutoModelForCausalLM.from_pretrained(
        trial.base, quantization_config=config, device_map="cpu"
    )
    floats, trial.base = trial.load(trial.base), folder / "4bit"
    model.save_pretrained(trial.base)
    tiny.tokenizer().save_pretrained(trial.base)
    from bitsandbytes.functional import dequantize_4bit

    for name, weight in model.named_parameters():
        if hasattr(weight, "quant_state"):
            values = dequantize_4bit(weight.data, weight.quant_state)
            floats.get_parameter(name).data = values.T.contiguous() if family == "gpt2" else values
    return trial, floats


def assert_tunes_and_merges(trial, floats, **keys):
    adapter, merged = trial.folder / "adapter", trial.folder / "merged"
    record = trial.run(
        "finetune",
        model_name_or_path=trial.base,
        dataset_name_or_path=trial.data,
        output_dir=adapter,
        do_train=True,
        lora=True,
        max_steps=2,
        learning_rate=0.02,
        logging_steps=1,
        **keys,
    )
    assert_close("the first loss", record["history"][0]["loss"], trial.loss(floats))
    assert abs(trial.loss(floats) - trial.base_loss) > 5e-4  # so the float model would not pass
    trial.run("merge", lora_path=adapter, output_dir=merged)
    tuned = PeftModel.from_pretrained(floats, adapter).eval()
    assert_close("the merged loss", trial.loss(trial.load(merged)), trial.loss(tuned))
    assert_close("the adapter's loss", trial.loss(load(adapter)), trial.loss(tuned))


@pytest.mark.parametrize(
    ("family", "kind", "is_nested", "keys"),
    [
        ("qwen2", "nf4", True, {"weight_quantize_algo": "nf4"}),  # as a QLoRA config has it
        ("gpt2", "fp4", False, {}),
    ],
)
def test_a_base_in_bitsandbytes_4_bits(family, kind, is_nested, keys, tmp_path):
    trial, floats = in_4_bits(tmp_path, family, kind, is_nested)
    assert any(isinstance(layer, BlockwiseLinear) for layer in load(trial.base).modules())
    assert_tunes_and_merges(trial, floats, **keys)


def test_gpt_oss_in_mxfp4(tmp_path):
    trial = Trial(tiny_model("gpt_oss"), tmp_path)
    tensors = load_file(trial.base / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        shape = (experts, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 123, shape, dtype=torch.uint8)
    save_file(tensors, trial.base / "model.safetensors", {"format": "pt"})
    config = json.loads((trial.base / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    (trial.base / "config.json").write_text(json.dumps(config))
    floats = AutoModelForCausalLM.from_pretrained(
        trial.base, quantization_config=Mxfp4Config(dequantize=True)
    )
    assert_tunes_and_merges(trial, floats.float().eval())
