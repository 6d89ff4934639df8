"""Exports, as readers that we did not write see them; and their files, as we read them."""

import importlib.util
import json
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from llm.errors import InputError
from tests.support import tiny
from tests.support.quant_job import BALANCED, INT4, INT8, W8A8, WIDE, distance, load, with_outliers

SMOOTH = {"smooth": True, "smooth_all_linears": True}


def stock(folder, **options):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **options
    )
    assert not report["missing_keys"]
    return model


@pytest.fixture(scope="module")
def quant_linear():
    """auto-gptq's own layer. `make test` puts the package where nothing can import it."""
    file = Path(sys.prefix, "oracles/auto_gptq/nn_modules/qlinear/qlinear_cuda.py")
    if not file.exists():
        pytest.skip("needs auto-gptq in .venv/oracles")
    spec = importlib.util.spec_from_file_location("qlinear_cuda", file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.QuantLinear


def with_kernel(folder, quant_linear):
    """A stock model, with auto-gptq's layers wherever the file has packed ones."""
    config, tensors = AutoConfig.from_pretrained(folder), load_file(folder / "model.safetensors")
    settings = json.loads((folder / "quantize_config.json").read_text())
    del config.quantization_config
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name in [key.removesuffix(".g_idx") for key in tensors if key.endswith(".g_idx")]:
        shape = len(tensors[f"{name}.g_idx"]), tensors[f"{name}.scales"].shape[1]
        has_bias = model.get_submodule(name).bias is not None
        grid = settings["bits"], settings["group_size"]
        model.set_submodule(name, quant_linear(*grid, *shape, has_bias, weight_dtype=torch.float32))
    model.load_state_dict(tensors)
    return model.eval()


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", {}),
        ("llama", {"symmetric": False, "group_size": 16, "auto_clip": True}),
        ("qwen2", {"quant_type": "weight_only_int8", "symmetric": False}),
        ("qwen2", {"do_awq": True, "group_size": -1, "skip_list_names": "layers.1.mlp"}),
        ("gpt2", {"shift": True, "smooth": True}),
    ],
)
def test_auto_gptqs_kernel_gives_our_logits(family, keys, quant, quant_linear):
    model = tiny.model(family, **WIDE if family != "gpt2" else {})
    if keys.get("group_size") == 16:  # zero points of 0
        model.model.layers[0].mlp.up_proj.weight.data.abs_()
    quant.use(model)
    folder = quant.export(do_gptq=True, readers="sculler", **keys)
    assert quant.config()["checkpoint_format"] == "gptq"
    assert distance(load(folder), with_kernel(folder, quant_linear)) < 1e-5


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", INT4),
        ("llama", {"do_awq": True, "symmetric": False, "export_format": "compressed-tensors"}),
        ("qwen2", INT8 | {"skip_list_names": "down_proj"}),
        ("qwen2", INT8 | {"group_size": 8, "symmetric": False}),
        ("llama", W8A8 | SMOOTH | {"do_gptq": True, "quant_type": "a8w8"}),
        ("llama", W8A8 | {"symmetric": False}),
        ("opt", {"do_ptq": True, "ptq_step": 2, "shift": True, **SMOOTH}),
        ("bloom", {"do_ptq": True, "shift": True, "smooth": True}),
        ("gemma3", INT4),
        ("mixtral", INT4),
        ("qwen3_moe", INT8),
    ],
)
def test_compressed_tensors_gives_our_logits(family, keys, quant):
    pytest.importorskip("compressed_tensors")
    quant.use(tiny.model(family))
    folder = quant.export(**keys, readers="transformers")
    assert quant.config()["quant_method"] == "compressed-tensors"
    assert distance(load(folder), stock(folder)) < 1e-5
    assert AutoTokenizer.from_pretrained(folder).chat_template == tiny.CHATML
    assert json.loads((folder / "generation_config.json").read_text())["eos_token_id"] == [2, 0]


def test_the_awq_file_has_the_layout_of_the_gemm_kernel(quant):
    folder = quant.export(do_awq=True)
    tensors, name = load_file(folder / "model.safetensors"), "model.layers.1.mlp.down_proj"
    shifts = 4 * torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])
    levels, zeros = (
        (tensors[f"{name}.{field}"][..., None] >> shifts & 15).flatten(1)
        for field in ("qweight", "qzeros")
    )
    groups = torch.arange(48) // quant.config()["group_size"]
    weight = (levels - zeros[groups]) * tensors[f"{name}.scales"][groups].float()
    assert torch.equal(load(folder).get_submodule(name).weight, weight.T)


@pytest.mark.parametrize("keys", [BALANCED, SMOOTH, W8A8])
def test_other_loaders_refuse_what_they_could_not_run(keys, quant):
    model = quant.use(with_outliers(tiny.model("llama" if "shift" in keys else "gpt2")))
    folder = quant.export(**(W8A8 if keys is W8A8 else INT8) | keys)
    dry = quant.run(**(W8A8 if keys is W8A8 else INT8) | keys, dry_run=1, output_dir=folder / "x")
    assert "Only Sculler will load" in dry
    assert quant.config()["sculler_format"] == 1
    with pytest.raises(ValueError, match="quant_method"):
        AutoModelForCausalLM.from_pretrained(folder)
    assert distance(load(folder), model) < 0.03
    explicit = quant.run(
        2, **W8A8 | keys, export_format="compressed-tensors", output_dir=folder / "x"
    )
    assert "remove export_format" in explicit


@pytest.mark.parametrize(
    ("family", "keys", "kind", "most"),
    [
        ("llama", {"do_ptq": True, "quant_type": "float16"}, "F16", 2e-3),
        ("qwen2", INT8, "Q8_0", 0.05),
        ("qwen3", {"do_gptq": True}, "IQ4_NL", 0.6),
    ],
)
def test_gguf_opens_in_transformers_with_the_perplexity_that_we_report(
    family, keys, kind, most, quant
):
    gguf = pytest.importorskip("gguf")
    whole = {"use_sliding_window": False, "layer_types": None} if family != "llama" else {}
    heads = {"head_dim": 128} if family == "qwen3" else {}  # transformers does not read the file's
    model = quant.use(tiny.model(family, **WIDE, **whole, **heads))
    text = quant.folder / "text.txt"
    text.write_text("Where is my parcel? It was due on Monday.")
    folder = quant.export(**keys, export_format="gguf", do_eval=True, eval_dataset=text)
    theirs = stock(folder, gguf_file=f"model-{kind}.gguf")
    assert 0 < distance(theirs, model) < most
    tokens = torch.tensor([tiny.tokenizer().encode(text.read_text())])
    loss = theirs(tokens, labels=tokens).loss.item()
    assert quant.record()["results"]["eval_loss"] == pytest.approx(loss, abs=1e-4)
    fields = gguf.GGUFReader(folder / f"model-{kind}.gguf").fields
    assert fields["tokenizer.chat_template"].contents() == tiny.CHATML
    assert fields["tokenizer.ggml.eos_token_id"].contents() == 2
    assert "holds a finished run" in quant.run(2, **keys, export_format="gguf")


def rewrite(folder, tensors=None, **settings):
    if tensors:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= settings
    (folder / "config.json").write_text(json.dumps(config))


def test_we_read_another_tools_gptq_with_shuffled_groups_and_idle_biases(quant, quant_linear):
    quant.use(tiny.model(**WIDE))
    folder = quant.export(**INT4, export_format="gptq", symmetric=False, readers="transformers")
    tensors = load_file(folder / "model.safetensors")
    for key in [key for key in tensors if key.endswith(".g_idx")]:
        tensors[key] = tensors[key][torch.randperm(len(tensors[key]))]
    rewrite(folder, tensors, desc_act=True)
    theirs = with_kernel(folder, quant_linear)
    tensors["model.layers.0.mlp.up_proj.bias"] = torch.zeros(96)
    rewrite(folder, tensors)
    assert distance(load(folder), theirs) < 1e-5
    for key in [key for key in tensors if key.endswith(".qzeros")]:
        tensors[key] = tensors[key] + 0x11111111
    rewrite(folder, tensors, checkpoint_format="gptq_v2")
    assert distance(load(folder, dequantize=True), theirs) < 1e-5


def test_an_awq_file_that_scales_its_activations_is_refused(quant):
    folder = quant.export(**INT4, export_format="awq")
    scales = {"model.layers.0.mlp.act.scales": torch.full((48,), 2.0)}
    rewrite(folder, load_file(folder / "model.safetensors") | scales)
    with pytest.raises(InputError, match="scales an activation"):
        load(folder)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bits": 3}, "its bits is 3"),
        ({"bits": 8}, "is not stored as its quantization_config says"),
        ({"group_size": 8}, "is not stored as its quantization_config says"),
        ({"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        ({"quant_method": "fp8"}, "not fp8"),
        ({"quant_method": "compressed-tensors"}, "damaged"),
        ({"sculler_format": 2}, "newer Sculler"),
    ],
)
def test_a_file_that_we_cannot_read_is_refused(settings, message, quant):
    rewrite(folder := quant.export(**INT4, export_format="gptq"), **settings)
    with pytest.raises(InputError, match=message):
        load(folder)
