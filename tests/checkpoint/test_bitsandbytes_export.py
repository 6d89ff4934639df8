"""`merge --quantize_to` saves what transformers saves, and both programs load it."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from llm import cli
from llm.modeling.hub.hub_kernels import refusing_downloads
from llm.modeling.tuners.qlora import keep_trainable_layout
from tests.support.tuning import logits, save_base, trainer_for

pytest.importorskip("bitsandbytes")


@pytest.mark.parametrize(
    ("family", "kind", "is_nested"),
    [
        ("llama", "nf4", True),
        pytest.param("gpt2", "fp4", False, marks=pytest.mark.thorough),
        pytest.param("qwen3_moe", "nf4", False, marks=pytest.mark.thorough),
    ],
)
@refusing_downloads()
def test_the_export_equals_transformers_own(family, kind, is_nested, tmp_path, capsys):
    # bitsandbytes' AVX-512 kernel is wrong where a block of 64 spans two rows.
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16}
    base, out = save_base(tmp_path / "base", family, **sizes), tmp_path / "out"
    flags = [f"--quantize_to={kind}", f"--weight_double_quant={is_nested}"]
    assert cli.main(["merge", f"--model_name_or_path={base}", f"--output_dir={out}", *flags]) == 0
    assert ("stay in floating point" in capsys.readouterr().err) == (family == "qwen3_moe")
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=is_nested
    )
    stock = AutoModelForCausalLM.from_pretrained(base, quantization_config=config)
    stock.save_pretrained(tmp_path / "stock")
    ours = {k: v for file in out.glob("*.safetensors") for k, v in load_file(file).items()}
    torch.testing.assert_close(
        ours, load_file(tmp_path / "stock/model.safetensors"), atol=0, rtol=0
    )

    loaded = AutoModelForCausalLM.from_pretrained(out)
    for model in (loaded, stock):
        keep_trainable_layout(model)  # otherwise some CPUs compute in bf16
    torch.testing.assert_close(logits(loaded), logits(stock))
    own = trainer_for(out, tmp_path / "tuned", lora=True).model
    torch.testing.assert_close(logits(own), logits(stock), atol=1e-4, rtol=0)
