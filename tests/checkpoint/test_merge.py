"""A merged model gives the logits of its base and adapter, and is never half there."""

import copy
import json
import subprocess
import sys

import pytest
import torch
from peft import AdaLoraConfig, PeftModel, get_peft_model
from safetensors import safe_open
from transformers import AutoModelForCausalLM, AutoTokenizer

from llm import cli
from llm.weight_formats import shards
from tests.checkpoint.test_small_updates import WIDE, flat, kept_share
from tests.conftest import ROOT
from tests.support import tiny
from tests.support.stock import with_lora
from tests.support.tuning import METHODS, QLORA_FORMATS, logits, save_base, trained

ADAPTERS = ("lora", "rslora", "dora", "pissa", "adalora", "longlora", "embeddings", "tokens")


@pytest.fixture
def merge(tmp_path, capsys):
    def run(*flags, status=0):
        capsys.readouterr()
        paths = [f"--lora_path={tmp_path / 'adapter'}", f"--output_dir={tmp_path / 'merged'}"]
        found, printed = cli.main(["merge", *paths, *flags]), "".join(capsys.readouterr())
        assert found == status, printed
        return printed

    return run


def assert_merged(folder, model):
    merged, report = AutoModelForCausalLM.from_pretrained(
        folder / "merged", output_loading_info=True
    )
    assert not any(report.values())
    torch.testing.assert_close(logits(merged), logits(model), atol=1e-4, rtol=1e-4)
    return merged


def keys_in(folder):
    return {key for file in folder.glob("*.safetensors") for key in safe_open(file, "pt").keys()}  # noqa: SIM118


@pytest.mark.parametrize("keys", [*(METHODS[name] for name in ADAPTERS)], ids=ADAPTERS)
@pytest.mark.parametrize("family", ["llama", "qwen2"], ids=["tied", "untied"])
def test_each_adapter_merges(family, keys, merge, tmp_path):
    base = save_base(tmp_path / "base", family, max_position_embeddings=64)
    trainer = trained(base, tmp_path / "adapter", **keys)
    merge()
    merged = assert_merged(tmp_path, trainer.model)
    assert keys_in(tmp_path / "merged") == keys_in(base)
    assert len(AutoTokenizer.from_pretrained(tmp_path / "merged")) <= merged.config.vocab_size
    assert merged.generation_config.eos_token_id == [2, 0]  # the end of a turn, and of a text


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "bloom", "mixtral", "qwen3_moe", "gemma3"])
def test_families_whose_files_differ_from_their_modules(family, merge, tmp_path):
    base = save_base(tmp_path / "base", family)
    trainer = trained(base, tmp_path / "adapter", **METHODS["tokens"])
    merge("--max_shard_size=0.00003")
    assert_merged(tmp_path, trainer.model)
    assert keys_in(tmp_path / "merged") == keys_in(base)
    assert len(list(tmp_path.glob("merged/model-*-of-*.safetensors"))) > 2


@pytest.mark.parametrize("packing", QLORA_FORMATS)
@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_qlora_merges_into_the_base_that_it_was_trained_on(family, packing, merge, tmp_path):
    base = save_base(tmp_path / "base", family)
    trainer = trained(base, tmp_path / "adapter", lora=True, **QLORA_FORMATS[packing])
    assert "rounds it" in merge()
    assert_merged(tmp_path, trainer.model)
    merge("--weight_quantize_algo=none", "--overwrite_output_dir")
    on_float = PeftModel.from_pretrained(tiny.model(family), tmp_path / "adapter")
    assert not torch.allclose(logits(assert_merged(tmp_path, on_float)), logits(trainer.model))


@pytest.mark.parametrize(
    "options",
    [
        {"modules_to_save": ["embed_tokens", "lm_head", "norm"]},
        {"modules_to_save": ["lm_head", "up_proj"]},
        {"target_modules": ["q_proj", "lm_head"], "rank_pattern": {"q_proj": 2}},
        {"target_modules": ["embed_tokens"]},
        {"bias": "all"},
        None,
    ],
    ids=str,
)
def test_other_tools_adapters_merge_and_untie_where_they_must(options, merge, tmp_path):
    base = save_base(tmp_path / "base", attention_bias=True)
    model = AutoModelForCausalLM.from_pretrained(base)
    adalora = AdaLoraConfig(task_type="CAUSAL_LM", total_step=2, target_modules=["v_proj"])
    model = with_lora(model, **options) if options else get_peft_model(model, adalora)
    for weight in model.parameters():
        weight.data += 0.05 * weight.requires_grad * torch.randn_like(weight)
    model.save_pretrained(tmp_path / "adapter")
    merge()
    merged = assert_merged(tmp_path, model)
    assert merged.config.tie_word_embeddings == (
        "lm_head" not in str(options) and "embed" not in str(options)
    )


def test_a_pickled_16_bit_base_keeps_its_dtype_and_a_light_update(merge, tmp_path):
    base = tmp_path / "base"
    (model := tiny.model(**WIDE).bfloat16()).save_pretrained(save_base(base))
    (base / "model.safetensors").unlink()
    torch.save(model.state_dict(), base / "pytorch_model.bin")
    trainer = trained(base, tmp_path / "adapter", lora=True, learning_rate=2e-5)
    assert "warning" not in merge()
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert merged.dtype == torch.bfloat16
    exact = copy.deepcopy(trainer.model).merge_and_unload()
    start, goal, saved = map(flat, (model, exact, merged))
    assert kept_share(start, goal, goal.bfloat16()) < 0.5
    assert kept_share(start, goal, saved) == pytest.approx(1, abs=0.05)
    lost = json.loads((tmp_path / "merged/run.json").read_text())["results"]["lost_share"]
    assert lost == pytest.approx(1 - kept_share(start, goal, saved), abs=1e-3)
    assert "warning" not in merge("--save_dtype=float32", "--overwrite_output_dir")
    assert_merged(tmp_path, trainer.model)


def test_an_update_that_16_bits_cannot_hold_is_saved_in_fp32_unless_asked(merge, tmp_path):
    base, model = save_base(tmp_path / "base"), tiny.model().bfloat16()
    for weight in model.parameters():  # one near zero could hold any update
        weight.data += weight.sign() / 8
    model.save_pretrained(base)
    trainer = trained(base, tmp_path / "adapter", lora=True, learning_rate=3e-8)
    assert "Serve it in float32" in merge()
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "merged").dtype == torch.float32
    assert_merged(tmp_path, trainer.model)
    assert "changes the adapter's update by" in merge(
        "--save_dtype=bfloat16", "--overwrite_output_dir"
    )
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "merged").dtype == torch.bfloat16


def test_faults_lose_nothing(merge, tmp_path, monkeypatch):
    base = save_base(tmp_path / "base")
    trainer = trained(base, tmp_path / "adapter", lora=True)
    other = save_base(tmp_path / "other", hidden_size=16)
    assert "its shapes are not the model's" in merge(f"--model_name_or_path={other}", status=2)
    assert "holds this run's lora_path" in merge(f"--output_dir={tmp_path / 'adapter'}", status=2)
    assert "did not write" in merge(f"--output_dir={base}", status=2)
    assert "device = 'tpu'" in merge("--device=tpu", status=2)

    def fail(*_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(shards, "save_file", fail)
        assert "No space left" in merge(status=1)
    assert not [path for path in tmp_path.glob("merged/*") if not path.name.endswith("lock")]
    merge()
    assert "set overwrite_output_dir" in merge(status=2)
    monkeypatch.setattr(shards, "save_file", fail)
    merge("--overwrite_output_dir", status=1)
    assert_merged(tmp_path, trainer.model)


def test_adapters_that_are_no_sum_are_refused(merge, tmp_path):
    base = save_base(tmp_path / "base")
    trained(base, tmp_path / "adapter", **METHODS["prefix"])
    assert "a PREFIX_TUNING adapter, not LoRA" in merge(status=2)
    model = with_lora(AutoModelForCausalLM.from_pretrained(base), init_lora_weights="pissa")
    model.save_pretrained(tmp_path / "pissa")
    assert "init_lora_weights = pissa" in merge(f"--lora_path={tmp_path / 'pissa'}", status=2)


MEASURE = """
import re, sys
from pathlib import Path
import llm.checkpoint.merging, llm.training
from llm.run_merge import main

def status(key):
    return int(re.search(key + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024

assert main(sys.argv[1:3]) == 0  # a small model first, for what is imported on the way
Path("/proc/self/clear_refs").write_text("5")
before = status("VmRSS")
assert main(sys.argv[3:]) == 0
print(status("VmHWM") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.thorough
def test_ten_shards_need_the_memory_of_about_two(tmp_path):
    words = []
    large = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 80}
    for name, sizes in {"small": {}, "large": large}.items():
        tiny.model(**sizes).save_pretrained(base := tmp_path / name, max_shard_size="32MB")
        tiny.tokenizer().save_pretrained(base)
        model = with_lora(AutoModelForCausalLM.from_pretrained(base), target_modules=["up_proj"])
        model.save_pretrained(f"{base}-lora")
        words += [f"--lora_path={base}-lora", f"--output_dir={base}-merged"]
    assert len(list(base.glob("*.safetensors"))) >= 10
    printed = subprocess.check_output([sys.executable, "-c", MEASURE, *words], cwd=ROOT)
    assert int(printed) < 2.5 * 32e6
