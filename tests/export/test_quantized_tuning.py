"""Adapters and training around quantization: before it, through it, and on its result."""

import json

import pytest
import torch
from peft import PeftModel

from llm import run_finetune, run_generate, run_merge
from llm.modeling.tuners.qlora import count_parameters
from tests.support import tiny
from tests.support.quant_job import BALANCED, INT4, INT8, W8A8, distance, load

QAT = {"do_qat": True, "learning_rate": 0.003, "max_steps": 4, "logging_steps": 4}


def tune(quant, base, status=0, **keys):
    out = quant.folder / f"tuned{len(list(quant.folder.iterdir()))}"
    keys = {"do_train": True, "lora": True, "learning_rate": 0.01, "max_steps": 3} | keys
    assert run_finetune.main(quant.argv(model_name_or_path=base, output_dir=out, **keys)) == status
    return out


def merge(adapter, status=0):
    assert run_merge.main([f"--lora_path={adapter}", f"--output_dir={adapter}_merged"]) == status
    return f"{adapter}_merged"


@pytest.mark.parametrize(
    ("family", "keys"),
    [("llama", {"do_gptq": True}), ("qwen2", {"do_awq": True}), ("gpt2", INT8), ("mixtral", INT4)],
)
def test_lora_trains_on_an_export_and_merges(family, keys, quant, capsys):
    model = quant.use(tiny.model(family))
    base = quant.export(**keys)
    packed, unpacked = load(base), load(base, dequantize=True)
    assert count_parameters(packed) == count_parameters(model)
    held, floats = (
        sum(w.nbytes for n, w in each.named_parameters() if ".0." in n)
        for each in (packed, unpacked)
    )
    assert held < 0.4 * floats

    adapter = tune(quant, base)
    theirs = PeftModel.from_pretrained(unpacked, adapter)
    assert distance(load(adapter), theirs) < 1e-5 < distance(load(adapter), packed)
    assert distance(load(merge(adapter)), theirs) < 1e-5
    assert quant.record(adapter)["model"]["quantization"]["bits"] in (4, 8)
    assert ("experts, so they stay frozen" in capsys.readouterr().err) == (family == "mixtral")


def test_an_export_with_steps_takes_lora_and_generates_as_stock_code_does(quant, capsys):
    base = quant.export(**W8A8, **BALANCED)
    adapter = tune(quant, base, do_eval=True, eval_on_start=True)
    record = quant.record(adapter)
    assert record["results"]["eval_loss"] < record["history"][0]["eval_loss"]
    replies = []
    for flags in ([], ["--dequantize"], ["--no_fast_path"]):
        capsys.readouterr()
        asking = [f"--model_name_or_path={adapter}", "--prompt=Hi", "--max_new_tokens=6"]
        assert run_generate.main([*asking, *flags]) == 0
        replies.append(capsys.readouterr().out)
    assert len(set(replies)) == 1
    merge(adapter, status=2)
    assert "the model that it was made from" in capsys.readouterr().err


def test_only_a_dequantized_model_is_trained_in_full(quant, capsys):
    base = quant.export(**INT4)
    tune(quant, base, status=2, lora=None)
    assert "Set lora, or set dequantize" in capsys.readouterr().err
    tune(quant, base, status=2, weight_quantize_algo="weight_only_int8")
    assert "quantized already" in capsys.readouterr().err
    tuned = tune(quant, base, lora=None, dequantize=True, learning_rate=1e-6)
    assert "quantization_config" not in json.loads((tuned / "config.json").read_text())
    assert 0 < distance(load(tuned), load(base)) < 1e-2


@pytest.mark.parametrize(
    "keys", [{}, {"new_tokens": "zork,grue"}, {"weight_quantize_algo": "weight_only_int8"}]
)
def test_lora_path_gives_what_merging_first_does(keys, quant):
    quant.use(tiny.model(vocab_size=500) if "new_tokens" in keys else tiny.model())
    adapter = tune(quant, quant.keys["model_name_or_path"], **keys)
    quant.export(do_gptq=True, do_eval=True, model_name_or_path=None, lora_path=adapter)
    direct, loss = quant.weights(), quant.record()["results"]["float_eval_loss"]
    quant.export(do_gptq=True, do_eval=True, model_name_or_path=merge(adapter))
    assert quant.weights() == direct and quant.record()["results"]["float_eval_loss"] == loss


@pytest.mark.parametrize("keys", [INT8, {"do_gptq": True}])
def test_the_export_is_prompted_as_it_was_tuned(keys, quant):
    adapter = tune(quant, quant.keys["model_name_or_path"], default_system="Be brief.")
    folder = quant.export(**keys, lora_path=adapter, new_tokens="zork")
    assert "Be brief." in (folder / "tokenizer_config.json").read_text()
    assert "new_tokens" in quant.printed and "zork" not in (folder / "tokenizer.json").read_text()


def test_qat_refuses_a_saved_adapter_that_is_not_lora(job, quant, tmp_path):
    job.run(peft_method="lokr", max_steps=1, output_dir=(adapter := tmp_path / "adapter"))
    assert "Merge any adapter first" in quant.run(2, **QAT, lora_path=adapter)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", {"quant_type": "weight_only_int4", "export_format": "gptq", "recompute": True}),
        ("llama", {"quant_type": "weight_only_int4", "lora": True, "symmetric": False}),
        ("qwen2", {"lora": True, "skip_list_names": "down_proj", "ptq_step": 2}),
        ("gpt2", {"quant_type": "weight_only_int4", "lora": True}),
        ("llama", {"quant_type": "nvfp4a16", "lora": True}),
        ("mixtral", {"quant_type": "weight_only_int4", "lora": True}),
        ("mixtral", {"act_quant_method": "abs_max", "readers": "sculler"}),
    ],
)
def test_qat_exports_what_it_trained(family, keys, quant):
    quant.use(tiny.model(family))
    folder = quant.export(**QAT | keys, do_eval=True, eval_on_start=True)
    results, training = quant.record()["results"], quant.record(folder / "training")
    assert training["results"]["eval_loss"] < training["history"][0]["eval_loss"]
    gap = abs(results["eval_loss"] - training["results"]["eval_loss"])
    # A rounded input may tip either way, with the order of a sum.
    assert gap < (1e-5 if "quant_type" in keys else 2e-3)
    assert gap < abs(results["eval_loss"] - results["float_eval_loss"]) or "quant_type" not in keys
    assert training["status"] == "finished" and "PEFT's own code" not in quant.printed


def test_qat_resumes_exactly_and_only_under_the_same_rounding(quant, monkeypatch):
    keys = QAT | {"lora": True, "save_steps": 3}
    quant.export(**keys)
    whole = quant.weights()

    def full_disk(*args):
        raise OSError("No space left on device")

    quant.export(**INT8)
    with monkeypatch.context() as patch:
        patch.setattr("llm.export.exporter.write_shards", full_disk)
        quant.run(1, **keys, overwrite_output_dir=True)
    assert "do_qat was" in quant.run(2, **keys, quant_type="weight_only_int8")
    assert "checkpoint-" in quant.run(**keys) and quant.weights() == whole


def test_a_dry_run_of_qat_checks_the_training(quant):
    assert "no linear layer" in quant.run(2, **QAT, lora=True, lora_target="nope", dry_run=True)
    assert "peak memory" in quant.run(**QAT, dry_run=True) and not quant.out.exists()


def test_the_gradient_passes_through_rounding():
    from quantization.input_transform import round_activations

    x = torch.tensor([[0.26, -0.31, 50.0]], requires_grad=True)
    rounded = round_activations(x, torch.tensor([0.1]))
    rounded.sum().backward()
    assert rounded[0].tolist() == pytest.approx([0.3, -0.3, 12.7])
    assert x.grad.tolist() == [[1, 1, 0]]
