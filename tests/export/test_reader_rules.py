"""What `quant` refuses or changes for its readers, and its check of the files that it wrote."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from llm.export import exporter
from quantization.formats import compressed_tensors
from tests.support import tiny
from tests.support.model_sweep import Trial, tensor_names
from tests.support.quant_job import INT4, INT8, WIDE, distance, load
from tests.support.tiny_configs import tiny_model

PTQ, NO_DATA = {"do_ptq": True}, {"dataset_name_or_path": None, "max_samples": None}
QUICK = NO_DATA | {"max_perplexity_ratio": 0}
GPTQ, MOE = INT4 | {"export_format": "gptq"}, {"moe_intermediate_size": 32}


@pytest.mark.parametrize(
    ("family", "keys", "message", "other"),
    [
        ("llama", GPTQ | {"group_size": 16}, "not of 16", "transformers"),
        ("llama", GPTQ | {"symmetric": False}, "no GPTQ file with zero points", "transformers"),
        ("llama", PTQ | {"group_size": 32}, "one symmetric scale", "transformers"),
        ("llama", INT8 | {"symmetric": False}, "zero points at 8 bits", "transformers"),
        ("llama", INT8 | {"skip_list_names": "k_proj"}, "joins model.layers.0", "transformers"),
        ("falcon", GPTQ, "own kind of linear layer random", "vllm"),
        ("qwen3_moe", GPTQ, "leave the MoE experts random", "vllm"),
        ("qwen3_moe", GPTQ | {"skip_list_names": "experts"}, "every MoE expert", "transformers"),
        ("qwen3_moe", PTQ | {"quant_type": "nvfp4a16"}, "misreads MoE experts", "vllm"),
        ("qwen3_moe", PTQ | {"act_quant_method": "avg"}, "no static input scales", "sculler"),
    ],
)
def test_a_setting_is_refused_unless_its_reader_is_named(family, keys, message, other, quant):
    sizes = WIDE | (MOE if family == "qwen3_moe" else {})
    quant.use(tiny_model(family) if family == "falcon" else tiny.model(family, **sizes))
    printed = quant.run(2, **keys, dry_run=True)
    assert message in printed and f"set readers to {other}." in printed
    assert "It is for" in quant.run(**keys, readers=other, dry_run=True)


def test_defaults_give_way_to_the_readers(quant):
    quant.use(tiny.model(**WIDE))
    printed = quant.run(do_gptq=True, symmetric=False, dry_run=True)
    assert "is compressed-tensors, not gptq" in printed and "for vLLM and transformers" in printed
    assert "not gptq: SGLang" in quant.run(do_gptq=True, readers="sglang", dry_run=True)
    assert "not written for vllm" in quant.run(2, **INT4, export_format="gguf", readers="vllm")
    quant.use(tiny.model("mixtral"))
    folder = quant.export(**PTQ, **QUICK)
    assert quant.record()["quantization"]["readers"] == ["vllm", "transformers"]
    assert distance(AutoModelForCausalLM.from_pretrained(folder), load(folder)) < 1e-5


def test_a_reader_that_the_model_rules_out_is_left_out_with_a_warning(quant):
    quant.export(**INT4, **QUICK)  # no group of 32 divides its 48 inputs
    assert "vLLM could not load" in quant.printed
    assert quant.record()["quantization"]["readers"] == ["transformers"]


SLOW = "mamba mamba2 rwkv xlstm gpt_bigcode kimi_linear bailing_hybrid beam dots3_note llama4"


@pytest.mark.parametrize(
    "model_type",
    [
        *("falcon", "llama4_text", "deepseek_v4", "olmo_hybrid"),
        *(pytest.param(name, marks=pytest.mark.thorough) for name in SLOW.split()),
    ],
)
def test_transformers_gives_the_loss_that_we_report(model_type, tmp_path):
    left = Trial(tiny_model(model_type), tmp_path).quantize()["quantization"]["left_float"]
    assert not [name for name in left if ".experts." in name and ".layers." in name]


def test_skipped_experts_load_in_transformers(quant):
    quant.use(tiny.model("qwen3_moe"))
    folder = quant.export(**INT8, **QUICK, skip_list_names="layers.0.mlp.experts")
    assert distance(AutoModelForCausalLM.from_pretrained(folder), load(folder)) < 1e-5


def test_experts_that_transformers_keeps_stacked_are_quantized_for_vllm(quant):
    model = quant.use(tiny_model("granitemoe"))
    assert "Set readers to vllm" in quant.run(**INT8, dry_run=True)
    folder = quant.export(**INT8, **QUICK, readers="vllm")
    assert "model.layers.1.block_sparse_moe.experts.3.up_proj.weight_packed" in tensor_names(folder)
    assert 0 < distance(load(folder), model) < 0.02
    assert distance(load(folder), load(folder, dequantize=True)) < 1e-5


def test_gpt_oss_is_written_as_it_is_published(quant):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model = quant.use(tiny.model("gpt_oss", intermediate_size=64))
    folder = quant.export(do_gptq=True, quant_type="mxfp4")
    assert quant.config()["quant_method"] == "mxfp4"
    tensors, name = (
        load_file(folder / "model.safetensors"),
        "model.layers.1.mlp.experts.gate_up_proj",
    )
    theirs = convert_moe_packed_tensors(tensors[f"{name}_blocks"], tensors[f"{name}_scales"])
    assert distance(theirs.float(), model.get_parameter(name).detach()) < 0.25
    assert torch.equal(tensors[f"{name}_bias"], model.get_parameter(f"{name}_bias"))


def test_a_tower_keeps_the_names_that_its_source_has(quant):
    quant.use(tiny.model("gemma3"))
    file = quant.keys["model_name_or_path"] / "model.safetensors"
    published = {
        name.replace("vision_tower.", "vision_tower.vision_model."): tensor
        for name, tensor in load_file(file).items()
    }
    save_file(published, file, {"format": "pt"})
    towers = {name for name in published if "vision_tower" in name}
    assert towers <= tensor_names(quant.export(**INT8, **QUICK))


@pytest.mark.parametrize("fault", ["a wrong level", "a lost tensor"])
def test_an_export_that_differs_from_what_was_scored_is_not_kept(fault, quant, monkeypatch):
    pack, write = compressed_tensors.pack, exporter.write_shards

    def one_level_off(levels, bits):
        packed = pack(levels, bits)
        packed[-1, -1] ^= 1
        return packed

    if fault == "a wrong level":
        monkeypatch.setattr(compressed_tensors, "pack", one_level_off)
    else:
        monkeypatch.setattr(
            exporter,
            "write_shards",
            lambda tensors, *rest: write(
                (t for t in tensors if t[0] != "model.norm.weight"), *rest
            ),
        )
    printed = quant.run(1, **INT8, **QUICK)
    assert ("differs from what was scored" if fault == "a wrong level" else "is missing") in printed
    assert not quant.out.exists()


def test_saved_settings_have_the_keys_of_older_readers(quant):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}
    model = quant.use(tiny.model(rope_parameters=dict(rope)))
    folder = quant.export(**INT8, **QUICK)
    config, tokenizer = (
        json.loads((folder / f"{name}config.json").read_text()) for name in ("", "tokenizer_")
    )
    assert config["rope_theta"] == 500 and config["rope_scaling"]["type"] == "linear"
    assert tokenizer["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert distance(load(folder), model) < 0.05
