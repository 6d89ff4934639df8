"""A checkpoint comes back as what it was: its class, its names, and what we do not train."""

import json
import re
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support import tiny
from tests.support.model_sweep import Trial, assert_close
from tests.support.processes import run_on_ranks
from tests.support.quant_job import distance
from tests.support.tiny_configs import tiny_model

PROCESSOR = {"preprocessor_config.json": '{"size": 8}', "video_preprocessor_config.json": "{}"}
TUNING = {"do_train": True, "max_steps": 2, "learning_rate": 0.02, "weight_decay": 0.5}
INT8 = {"do_ptq": True, "quant_type": "weight_only_int8"}


def slow(model_type):
    return pytest.param(model_type, marks=pytest.mark.thorough)


def tensors_in(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def as_published(model_type, folder):
    """In bf16, with the names, the head and the files that the family's real checkpoints have."""
    trial = Trial(tiny_model(model_type).bfloat16(), folder)
    tensors = tensors_in(trial.base) | {"mtp.fc.weight": torch.randn(64, 128).bfloat16()}
    if model_type == "gemma3":
        renames = {
            "vision_tower": "vision_tower.vision_model",
            "language_model": "language_model.model",
        }
        pattern = r"^(vision_tower(?!\.vision_model)|language_model(?!\.model|\.lm_head))"
        tensors = {re.sub(pattern, lambda m: renames[m[0]], k): v for k, v in tensors.items()}
    tensors |= {k: v.float() + 1e-4 for k, v in tensors.items() if k.endswith("A_log")}
    save_file(tensors, trial.base / "model.safetensors", {"format": "pt"})
    for name, text in (PROCESSOR | {"chat_template.json": '{"chat_template": "old"}'}).items():
        (trial.base / name).write_text(text)
    return trial


def finetune(trial, name, **keys):
    out = trial.folder / name
    keys = {"model_name_or_path": trial.base, "dataset_name_or_path": trial.data} | TUNING | keys
    trial.run("finetune", output_dir=out, **keys)
    return out


def assert_kept(trial, result, is_quantized=False):
    before, after = tensors_in(trial.base), tensors_in(result)
    untrained = [name for name in before if re.search("vis|mtp|multi_modal", name)]
    assert len(untrained) > 5
    for name in untrained:
        assert torch.equal(after[name], before[name]), name
    layers = {name.rpartition(".")[0] for name in after} if is_quantized else after.keys()
    assert layers == (
        {name.rpartition(".")[0] for name in before} if is_quantized else before.keys()
    )
    assert {name: (result / name).read_text() for name in PROCESSOR} == PROCESSOR
    assert not (result / "chat_template.json").exists()  # it would hide the tuned template
    config = json.loads((result / "config.json").read_text())
    assert config["architectures"] == [trial.stock_class.__name__]
    trial.load(result)


@pytest.mark.parametrize("model_type", ["qwen3_5", "gemma3", slow("gemma4")])
def test_merging_and_quantizing_keep_what_is_not_trained(model_type, tmp_path):
    trial = as_published(model_type, tmp_path)
    adapter = finetune(trial, "adapter", lora=True)
    trial.run("merge", lora_path=adapter, output_dir=(merged := tmp_path / "merged"))
    assert_kept(trial, merged)
    trial.run("quant", lora_path=adapter, output_dir=(export := tmp_path / "export"), **INT8)
    assert_kept(trial, export, is_quantized=True)
    assert (
        "mtp.fc"
        in json.loads((export / "config.json").read_text())["quantization_config"]["ignore"]
    )
    for name, tensor in tensors_in(trial.base).items():
        if name.endswith("A_log"):  # the files have it in fp32
            assert torch.equal(tensors_in(merged)[name], tensor)
            assert torch.equal(tensors_in(export)[name], tensor)


@pytest.mark.parametrize("model_type", ["qwen3_5", slow("gemma3")])
def test_full_tuning_keeps_what_is_not_trained_and_resumes(model_type, tmp_path):
    trial = as_published(model_type, tmp_path)
    keys = {"save_strategy": "steps", "save_steps": 1, "save_dtype": "bfloat16"}
    assert_kept(trial, out := finetune(trial, "out", **keys))
    assert "mtp.fc.weight" in tensors_in(out / "checkpoint-1")
    again = finetune(trial, "again", resume_from_checkpoint=out / "checkpoint-1", **keys)
    torch.testing.assert_close(tensors_in(again), tensors_in(out), rtol=0, atol=0)


@pytest.mark.thorough
def test_sharded_full_tuning_keeps_what_is_not_trained(tmp_path):
    trial, out = as_published("gemma3", tmp_path), tmp_path / "out"
    keys = {"model_name_or_path": trial.base, "dataset_name_or_path": trial.data, "output_dir": out}
    keys |= TUNING | {"sharding": "stage3", "device": "cpu", "save_dtype": "bfloat16"}
    run_on_ranks(2, ["finetune", *(f"--{key}={value}" for key, value in keys.items())])
    assert_kept(trial, out)


def test_a_run_that_began_on_the_text_only_class_resumes_on_it(tmp_path):
    """As every run of version 0.1 on such a checkpoint did."""
    trial = Trial(tiny_model("qwen3_5"), tmp_path)
    written = (file := trial.base / "config.json").read_text()
    file.write_text(written.replace("ForConditionalGeneration", "ForCausalLM"))
    keys = {"lora": True, "save_strategy": "steps", "save_steps": 1}
    out = finetune(trial, "out", **keys)
    assert not any("language_model" in name for name in tensors_in(out))
    file.write_text(written)
    again = finetune(trial, "again", resume_from_checkpoint=out / "checkpoint-1", **keys)
    torch.testing.assert_close(tensors_in(again), tensors_in(out), rtol=0, atol=0)


def peft_adapter(model, folder, config):
    """Returns the adapted model. Every weight is changed, so a part that is lost would show."""
    adapted = peft.get_peft_model(model, config)
    with torch.no_grad():
        for weight in filter(lambda weight: weight.requires_grad, adapted.parameters()):
            weight += 0.05 * torch.randn_like(weight)
    adapted.save_pretrained(folder)
    return adapted.eval()


def assert_merges_as(trial, adapter, adapted):
    merged = trial.folder / "merged"
    trial.run("merge", lora_path=adapter, model_name_or_path=trial.base, output_dir=merged)
    assert distance(trial.load(trial.base), adapted) > 0.01
    assert distance(trial.load(merged), adapted) < 1e-5
    out = finetune(trial, "more", lora_path=adapter, logging_steps=1, max_steps=1)
    first = json.loads((out / "run.json").read_text())["history"][0]["loss"]
    assert_close("the first loss", first, trial.loss(adapted))


@pytest.mark.parametrize("model_type", [slow("qwen3_5_moe"), "llama4"])
def test_an_adapter_of_the_text_only_class_goes_onto_the_wrapper(model_type, tmp_path):
    """Version 0.1 wrote such adapters, and so does any tool that uses AutoModelForCausalLM."""
    trial = Trial(tiny_model(model_type), tmp_path)
    text_only = AutoModelForCausalLM.from_config(tiny_model(model_type).config)
    weights = trial.load(trial.base).state_dict()
    text_only.load_state_dict(
        {re.sub(r"language_model\.", "", name): tensor for name, tensor in weights.items()},
        strict=False,
    )
    config = peft.LoraConfig(
        target_modules=["q_proj", "down_proj"],
        target_parameters=["experts.down_proj"],
        modules_to_save=["model.norm", "lm_head"],
    )
    assert_merges_as(trial, tmp_path / "old", peft_adapter(text_only, tmp_path / "old", config))


def test_an_adapter_of_the_vision_tower_too_is_merged_into_it(tmp_path):
    trial = Trial(tiny_model("qwen3_5"), tmp_path)
    config = peft.LoraConfig(target_modules=["q_proj", "qkv", "down_proj"])
    adapted = peft_adapter(trial.load(trial.base), tmp_path / "theirs", config)
    assert_merges_as(trial, tmp_path / "theirs", adapted)
    trial.run("quant", lora_path=tmp_path / "theirs", output_dir=tmp_path / "export", **INT8)
    name = "model.visual.blocks.0.attn.qkv.weight"
    wanted = adapted.merge_and_unload().get_parameter(name)
    for result in ("merged", "export"):
        torch.testing.assert_close(tensors_in(tmp_path / result)[name], wanted.detach())


@pytest.mark.parametrize("model_type", ["qwen3_moe", slow("mixtral"), "gemma3"])
def test_an_adapter_with_the_names_of_transformers_4_loads(model_type, tmp_path):
    """Those are the names in the base's files: one layer for each expert, and no `model.` first."""
    trial, old = Trial(tiny_model(model_type), tmp_path), tmp_path / "old"
    old.mkdir()
    weights, targets = {}, set()
    for key, weight in tensors_in(trial.base).items():
        if found := re.search(r"layers\.\d+\..*\b(\w+_proj|w[123])\.weight$", key):
            if key.startswith("vision"):
                continue
            targets.add(found[1])
            name = "base_model.model." + key.removesuffix(".weight")
            name = name.replace("language_model.layers", "language_model.model.layers")
            weights[f"{name}.lora_A.weight"] = 0.1 * torch.randn(4, weight.shape[1])
            weights[f"{name}.lora_B.weight"] = 0.1 * torch.randn(weight.shape[0], 4)
    save_file(weights, old / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": sorted(targets)}
    (old / "adapter_config.json").write_text(json.dumps(config | {"task_type": "CAUSAL_LM"}))

    shutil.copytree(trial.base, summed := tmp_path / "summed")
    tensors = tensors_in(summed)
    for key in tensors:
        name = "base_model.model." + key.removesuffix(".weight")
        name = name.replace("language_model.layers", "language_model.model.layers")
        if f"{name}.lora_A.weight" in weights:
            tensors[key] += 2 * weights[f"{name}.lora_B.weight"] @ weights[f"{name}.lora_A.weight"]
    save_file(tensors, summed / "model.safetensors", {"format": "pt"})
    assert_merges_as(trial, old, trial.load(summed))


def test_an_ia3_adapter_loads_and_merges(tmp_path):
    config = peft.IA3Config(
        target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]
    )
    trial = Trial(tiny.model(), tmp_path)
    adapted = peft_adapter(trial.load(trial.base), tmp_path / "theirs", config)
    assert_merges_as(trial, tmp_path / "theirs", adapted)


def test_named_lora_targets_leave_a_tower_of_other_layers_alone(tmp_path):
    trial = Trial(tiny_model("gemma4"), tmp_path)
    names = tensors_in(finetune(trial, "adapter", lora=True, lora_target="q_proj,v_proj"))
    assert names and all(".language_model." in name for name in names)


def test_default_lora_targets_cover_mamba_layers_and_experts(tmp_path):
    trial = Trial(tiny_model("nemotron_h"), tmp_path)
    trained = [k for k, v in tensors_in(finetune(trial, "a", lora=True)).items() if v.any()]
    for part in ("mixer.in_proj", "mixer.q_proj", "mixer.experts", "mixer.experts.base_layer"):
        assert any(name.endswith(f"{part}.lora_B.weight") for name in trained), part
    with pytest.raises(Exception, match=r"out_proj.*lora_target"):
        finetune(trial, "b", lora=True, lora_target="out_proj")
