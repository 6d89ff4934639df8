"""Calibrated methods on hybrids, latent attention, shared keys and shared experts."""

import pytest

from tests.support.model_sweep import Trial, assert_close
from tests.support.quant_job import load
from tests.support.tiny_configs import tiny_model

SAMPLE = ["qwen3_5_moe", "gemma4_text", "nemotron_h"]
OTHERS = "qwen3_next deepseek_v3 glm4_moe glm4_moe_lite gpt_oss lfm2 falcon_h1 granitemoehybrid"
SLOW = [pytest.param(name, marks=pytest.mark.thorough) for name in OTHERS.split()]


@pytest.mark.parametrize("model_type", SAMPLE + SLOW)
def test_awq_and_gptq_give_what_transformers_reads(model_type, tmp_path):
    """The run itself checks that AWQ's scales leave each layer's output as it was."""
    trial = Trial(tiny_model(model_type), tmp_path)
    methods = {"do_ptq": False, "do_awq": True, "do_gptq": True, "gptq_correction": True}
    record = trial.quantize(
        **methods,
        eval_dataset=trial.data,
        export_format="compressed-tensors",
        group_size=16,
        readers="transformers",
    )
    assert not any("does nothing" in fallback for fallback in record["fallbacks"])
    assert all(
        "output" in errors
        for name, errors in record["quantization"]["errors"].items()
        if ".experts." not in name
    )
    if model_type in ("qwen3_5_moe", "nemotron_h"):
        assert any(".experts.3." in name for name in record["quantization"]["errors"])
    ours = trial.loss(load(tmp_path / "export"))
    assert_close("the loss in Sculler", ours, record["results"]["eval_loss"])
