"""What `quant` does unasked: its default recipe, its perplexity check, and keeping a tuning."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file

from llm.arguments import QuantArgument
from llm.export import calibration_data
from quantization.driver import LayerwiseDriver
from tests.conftest import shared_file
from tests.export.test_quantized_tuning import QAT, tune
from tests.support import tiny
from tests.support.quant_job import INT4, INT8, distance, load, with_outliers

NO_DATA = {"dataset_name_or_path": None, "max_samples": None}
# A random model loses little, so a limit below 1 stands in for a ruined export.
STRICT = {"max_perplexity_ratio": 0.5}


def perplexity(model, examples):
    tokens = [torch.from_numpy(each.tokens).long()[None] for each in examples]
    total = sum(model(t, labels=t).loss.item() * (t.numel() - 1) for t in tokens)
    return math.exp(total / sum(t.numel() - 1 for t in tokens))


def test_do_ptq_alone_is_dynamic_smoothed_and_scored(quant):
    model = quant.use(with_outliers(tiny.model()))
    static = load(quant.export(do_ptq=True, act_quant_method="avg", smooth=False))
    export = load(quant.export(do_ptq=True, **NO_DATA))
    assert distance(export, model) < 0.3 * distance(static, model)
    (group,) = quant.config()["config_groups"].values()
    assert group["input_activations"]["dynamic"] and group["weights"]["num_bits"] == 8

    record, text = quant.record(), calibration_data.shipped_text("check", tiny.tokenizer(), 2048)
    assert record["quantization"]["methods"] == ["smooth"] and not record["fallbacks"]
    assert sum(map(len, text)) <= 8192 and "Perplexity on the shipped text" in quant.printed
    for name, each in {"float_check_ppl": model, "check_ppl": export}.items():
        assert record["results"][name] == pytest.approx(perplexity(each, text), rel=1e-3)


@pytest.mark.parametrize(
    ("keys", "activations", "smoothing"),
    [
        ({"do_ptq": True, "ptq_step": 16}, "static", "formula"),
        ({"do_ptq": True, "act_quant_method": "avg", "smooth": False}, "static", None),
        ({"do_qat": True}, "dynamic", None),
        (INT8, None, None),
    ],
)
def test_keys_that_are_set_keep_their_meaning(keys, activations, smoothing):
    args = QuantArgument(**keys)
    assert (args.activations, args.smoothing) == (activations, smoothing)


@pytest.mark.parametrize("family", ["gemma3", "bloom", "mpt"])
def test_the_default_smoothing_keeps_a_standard_format(family, quant):
    quant.use(tiny.model(family))
    quant.export(do_ptq=True)
    assert quant.config()["quant_method"] == "compressed-tensors"
    assert "does nothing" not in quant.printed


def test_the_check_takes_a_limited_sample_of_dev(quant, monkeypatch):
    quant.export(**INT8)
    results = quant.record()["results"]
    assert "on 5 of dev's 5 examples" in quant.printed and "eval_loss" not in results
    quant.export(**INT8, do_eval=True)
    assert quant.record()["results"]["eval_loss"] == pytest.approx(results["check_loss"])

    scored, run = [], LayerwiseDriver.run
    monkeypatch.setattr(LayerwiseDriver, "run", lambda *args: scored.extend(args[3]) or run(*args))
    dev = tiny.write_rows(quant.folder / "dev.json", [{"text": f"{n} ~" * 150} for n in range(50)])
    quant.export(**INT8, **NO_DATA, eval_dataset=dev)
    assert 7000 < sum(map(len, scored)) <= 8192


def test_a_ruined_export_fails_and_is_accepted_without_a_rerun(quant, monkeypatch):
    folder = quant.export(**INT8)
    earlier, waiting = quant.weights(), folder / "rejected-export"
    keys = INT4 | {"overwrite_output_dir": True}
    printed = quant.run(1, **keys, **STRICT)
    assert f"kept in {waiting}" in printed and "Done" not in printed
    assert quant.weights() == earlier and quant.record()["quantization"]["bits"] == 8
    kept, record = quant.weights(waiting), quant.record(waiting)
    assert record["status"] == "rejected"

    monkeypatch.setattr(LayerwiseDriver, "run", None)
    limit = printed.partition("--max_perplexity_ratio ")[2].split()[0]
    quant.run(**keys, max_perplexity_ratio=limit)
    assert quant.weights() == kept and not waiting.exists() and load(folder)
    assert quant.record()["status"] == "finished" and quant.record()["results"] == record["results"]


def test_the_default_limit_stops_an_export_that_lost_what_the_model_knew(quant):
    keys = {"lora": None, "max_steps": 40, "max_samples": 2, "gradient_accumulation_steps": 1}
    data = tiny.write_rows(quant.folder / "rows.json", [{"text": "Where is my parcel? " * 3}] * 2)
    tuned = tune(quant, quant.keys["model_name_or_path"], dataset_name_or_path=data, **keys)
    model = load(tuned)
    for layer in model.model.layers:  # one silent input with huge weights coarsens every scale
        layer.mlp.up_proj.weight.data[0] = 0
        layer.mlp.down_proj.weight.data[:, 0] = 1e3
    quant.use(model)
    assert "the limit is 1.5" in quant.run(1, **INT4, **NO_DATA, group_size=-1, eval_dataset=data)
    assert [path.name for path in quant.out.iterdir()] == ["rejected-export"]


@pytest.mark.parametrize("change", ["argument", "weights"])
def test_a_rejected_export_of_another_run_is_not_accepted(change, quant):
    quant.use(tiny.model())
    quant.run(1, **INT4, **STRICT)
    stale = quant.weights(quant.out / "rejected-export")
    if change == "weights":
        with_outliers(tiny.model()).save_pretrained(quant.keys["model_name_or_path"])
    quant.run(**INT4, max_perplexity_ratio=0, group_size=-1 if change == "argument" else None)
    assert quant.weights() != stale and not (quant.out / "rejected-export").exists()


def test_a_rejected_qat_export_is_accepted_without_training_again(quant, monkeypatch):
    quant.run(1, **QAT, **STRICT, lora=True)
    monkeypatch.setattr("llm.export.qat.train_and_export", None)
    quant.run(**QAT, lora=True)
    assert load(quant.out) and "train_loss" in quant.record()["results"]


def share_kept(saved, tuned, base):
    return (((saved - base) * (tuned - base)).sum() / (tuned - base).square().sum()).item()


def test_the_float_remainder_keeps_a_light_tuning(quant):
    base = quant.use(tiny.model(intermediate_size=2048).bfloat16()).state_dict()
    adapter = tune(quant, quant.keys["model_name_or_path"], learning_rate=1e-4, max_steps=1)
    folder = quant.export(**INT8, lora_path=adapter, skip_list_names="up_proj,gate_proj")
    name = "model.layers.0.mlp.up_proj"
    factors = load_file(adapter / "adapter_model.safetensors")
    down, up = (factors[f"base_model.model.{name}.lora_{x}.weight"].float() for x in "AB")
    config = json.loads((adapter / "adapter_config.json").read_text())
    before = base[f"{name}.weight"].float()
    tuned = before + up @ down * config["lora_alpha"] / config["r"]
    saved = load_file(folder / "model.safetensors")[f"{name}.weight"]
    assert share_kept(tuned.bfloat16().float(), tuned, before) < 0.5
    assert saved.dtype == torch.bfloat16
    assert share_kept(saved.float(), tuned, before) == pytest.approx(1, abs=0.05)


def test_an_adapter_on_a_quantized_base_is_not_rounded_back_to_it(quant):
    quant.use(tiny.model(intermediate_size=2048))
    base = quant.export(**INT4)
    adapter = tune(quant, base, learning_rate=3e-3, max_steps=1)
    export = quant.export(**INT4, model_name_or_path=base, lora_path=adapter)
    models = [load(each, dequantize=True) for each in (export, adapter, base)]
    models[1] = models[1].merge_and_unload()
    weights = [model.model.layers[0].mlp.up_proj.weight for model in models]
    assert share_kept(*weights) == pytest.approx(1, abs=0.1)


@pytest.mark.hub
@pytest.mark.thorough
def test_the_default_keeps_smollm2_within_five_percent(quant):
    text = shared_file("data/wikitext-2/test.txt").read_text()[:8000]
    (file := quant.folder / "wiki.txt").write_text(text)
    real = {"model_name_or_path": "HuggingFaceTB/SmolLM2-135M", "max_length": 512}
    quant.export(do_ptq=True, **NO_DATA, **real, eval_dataset=file)
    assert quant.record()["quantization"]["check"]["perplexity_ratio"] < 1.05
