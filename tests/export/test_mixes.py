"""Exports whose layers differ in type: llama.cpp's mixes, and those chosen by sensitivity."""

import itertools
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from llm.arguments import ModelArgument
from llm.export.source_model import SourceModel
from quantization.allocation import Option, allocate
from quantization.driver import LayerwiseDriver
from quantization.gguf_mixes import GgufMix, fitted
from quantization.grid import Grid
from quantization.recipe import Recipe
from quantization.sensitivity import Sensitivity
from tests.export.test_quantized_tuning import QAT, tune
from tests.export.test_readers import stock
from tests.support import tiny
from tests.support.quant_job import INT4, TOKENS, WIDE, distance, load, logits

TEXT = "Where is my parcel? It was due on Monday."


def kl(model, other, tokens=TOKENS):
    with torch.no_grad():
        p, q = (torch.distributions.Categorical(logits=m(tokens).logits) for m in (model, other))
    return torch.distributions.kl_divergence(p, q)


def with_a_sensitive_layer(model):
    """The first MLP writes much more than the rest, so that its errors count for more."""
    model.model.layers[0].mlp.down_proj.weight.data *= 8
    return model


def test_q4_k_m_has_the_types_that_llama_quantize_gives_smollm2():
    config = SimpleNamespace(num_hidden_layers=30, num_attention_heads=9, num_key_value_heads=3)
    mix = GgufMix("Q4_K_M", config, is_calibrated=True)
    widths = dict.fromkeys(("q", "k", "v", "o", "gate", "up"), 576) | {"down": 1536}
    types = {
        (number, name): fitted(mix.layer(number, f"{name}_proj"), width).name
        for number, (name, width) in itertools.product(range(30), widths.items())
    }
    assert Counter(types.values()) == {"Q5_0": 166, "Q4_K": 16, "Q6_K": 14, "Q8_0": 14}
    finer = [number for number in range(30) if types[number, "down"] == "Q6_K"]
    assert finer == [0, 1, 2, 5, 8, 11, 14, 17, 20, 23, 26, 27, 28, 29]


@pytest.mark.parametrize(
    ("keys", "width", "expected"),
    [
        ({"quant_type": "Q4_K_M", "do_gptq": True}, 256, "Q4_K Q6_K Q4_K Q6_K Q6_K"),
        ({"quant_type": "q5_k_m", "do_awq": True}, 64, "Q5_1 Q8_0 Q5_1 Q8_0 Q6_K"),
        ({"quant_type": "IQ4_XS"}, 64, "IQ4_NL Q8_0 IQ4_NL IQ4_NL IQ4_XS"),
    ],
)
def test_a_gguf_mix_has_its_types_and_the_kl_that_we_report(keys, width, expected, quant):
    gguf = pytest.importorskip("gguf")
    shape = {"hidden_size": width, "intermediate_size": 256, "num_hidden_layers": 1}
    model = quant.use(tiny.model(**shape, tie_word_embeddings=False))
    (text := quant.folder / "text.txt").write_text(TEXT)
    folder = quant.export(**keys, do_eval=True, eval_dataset=text)
    file = f"model-{keys['quant_type'].upper()}.gguf"
    types = {each.name: each.tensor_type.name for each in gguf.GGUFReader(folder / file).tensors}
    names = ("token_embd", "output", "blk.0.attn_q", "blk.0.attn_v", "blk.0.ffn_down")
    assert [types[f"{name}.weight"] for name in names] == expected.split()

    theirs, tokens = stock(folder, gguf_file=file), torch.tensor([tiny.tokenizer().encode(TEXT)])
    results, before = quant.record()["results"], tokens[:, :-1]
    assert results["eval_kl"] == pytest.approx(kl(model, theirs, before).mean().item(), rel=1e-2)
    agrees = model(before).logits.argmax(-1) == theirs(before).logits.argmax(-1)
    assert results["eval_top_token_agreement"] == pytest.approx(agrees.float().mean().item())
    assert f"KL divergence on dev: {results['eval_kl']:.4f}" in quant.printed


@pytest.mark.parametrize("family", ["llama", "gemma4_text"])
def test_sensitivity_predicts_the_kl_of_rounding_one_matrix(family, quant):
    model, grid = quant.use(with_a_sensitive_layer(tiny.model(family))), Grid(4, 16)
    args = ModelArgument(model_name_or_path=str(quant.keys["model_name_or_path"]))
    source = SourceModel(args, "cpu", ())
    driver = LayerwiseDriver(
        source.plan, Recipe(grid), source.read, torch.device("cpu"), torch.float32
    )
    inner = ("0.mlp.down_proj", "0.self_attn.v_proj", "1.mlp.up_proj", "1.self_attn.o_proj")
    names = [*(f"model.layers.{name}" for name in inner), "lm_head"]
    rows = torch.randint(tiny.VOCABULARY, (4, 64), generator=torch.Generator().manual_seed(0))
    predicted = Sensitivity(driver, dict.fromkeys(names, (grid,))).measure(list(rows))
    for name in names:
        other = with_a_sensitive_layer(tiny.model(family)).eval()
        weight = other.get_submodule(name).weight.data
        rounded = grid.round(weight, torch.ones(weight.shape[1])).values()
        other.get_submodule(name).weight = torch.nn.Parameter(rounded)
        assert 0.4 < predicted[name][0] / kl(model, other, rows).mean() < 2.5, name


def test_bits_go_where_they_remove_most_error():
    options = [
        [Option(4, 8.0), Option(5, 2.0), Option(8, 0.0)],
        [Option(80, 0.0), Option(40, 9.0)],
        [Option(4, 1.0), Option(5, 1.5), Option(8, 0.5)],
    ]
    chosen = [allocate(options, budget) for budget in (48, 49, 56, 96)]
    assert chosen == [[0, 1, 0], [1, 1, 0], [2, 1, 2], [2, 0, 2]]


def test_a_gguf_of_a_given_size_beats_one_type_throughout(quant):
    pytest.importorskip("gguf")
    quant.use(with_a_sensitive_layer(tiny.model(**WIDE, tie_word_embeddings=True)))
    quant.export(quant_type="q5_0")
    uniform = quant.record()["results"]
    quant.export(export_format="gguf", target_size_mb=uniform["size_bytes"] / 1e6)
    mixed, types = quant.record()["results"], quant.record()["quantization"]["types"]
    assert 0.95 * uniform["size_bytes"] < mixed["size_bytes"] <= uniform["size_bytes"]
    assert mixed["check_kl"] < 0.8 * uniform["check_kl"]
    assert types["model.layers.0.mlp.down_proj"] == "Q8_0" and "lm_head" not in types


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_compressed_tensors_mix_opens_in_transformers_and_here(family, quant):
    pytest.importorskip("compressed_tensors")
    model = tiny.model(family, **WIDE)
    quant.use(with_a_sensitive_layer(model) if family == "llama" else model)
    folder = quant.export(target_bits=6.2, group_size=32, do_gptq=family == "llama")
    types = quant.record()["quantization"]["types"]
    assert set(types.values()) == {"int4", "int8"}
    for fused in ("qkv", ("gate", "up")):
        for number in ".0.", ".1.":
            ends = tuple(f".{each}_proj" for each in fused)
            assert len({t for n, t in types.items() if number in n and n.endswith(ends)}) <= 1
    first = quant.config()["config_groups"]["group_0"]["targets"]
    assert all(name in first for name in types if ".experts." in name)
    weights = load_file(folder / "model.safetensors")
    stored = sum(8 * w.nbytes for n, w in weights.items() if n.endswith(("_packed", "_scale")))
    assert stored <= 6.2 * sum(w.prod() for n, w in weights.items() if n.endswith("_shape"))
    ours = logits(load(folder))
    assert distance(stock(folder), ours) < 1e-5 and distance(ours, model) < 0.5


@pytest.mark.parametrize(
    ("is_tied", "keys"),
    [(True, {"target_bits": 6}), (False, {"quant_type": "q4_0"}), (False, INT4)],
)
def test_gguf_leaves_a_skipped_head_float_and_needs_no_data(is_tied, keys, quant):
    pytest.importorskip("gguf")
    quant.use(tiny.model(**WIDE, num_hidden_layers=1, tie_word_embeddings=is_tied))
    quant.export(**keys, export_format="gguf", skip_list_names="lm_head", dataset_name_or_path=None)
    found = quant.record()["quantization"]
    assert found["left_float"] == ["model.embed_tokens" if is_tied else "lm_head"]
    assert ("auto_clip" in found["methods"]) == (keys != INT4)


def test_a_mix_merges_an_adapter_and_qat_trains_for_a_gguf_type(quant):
    pytest.importorskip("gguf")
    quant.use(tiny.model(**WIDE))
    adapter = tune(quant, quant.keys["model_name_or_path"], max_steps=1, learning_rate=0.1)
    folder = quant.export(lora_path=adapter, target_bits=16, group_size=32)
    assert distance(load(folder), load(adapter)) < 0.1 * distance(tiny.model(**WIDE), load(adapter))

    folder = quant.export(**QAT | {"max_steps": 1}, quant_type="q5_k_m", lora=True, do_eval=True)
    trained = quant.record(folder / "training")["results"]["eval_loss"]
    assert quant.record()["results"]["eval_loss"] == pytest.approx(trained, abs=5e-3)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"target_bits": 3}, "the smallest compressed-tensors export of this model needs 5."),
        ({"target_size_mb": 0.01, "export_format": "gguf"}, "0.01 is out of reach"),
        ({"target_bits": 5, "target_size_mb": 5}, "Keep one"),
        (INT4 | {"target_bits": 5}, "Remove it, or quant_type"),
        ({"target_bits": 5, "export_format": "gptq"}, "one type for all layers"),
        ({"target_bits": 6, "symmetric": False}, "no zero points at 8 bits"),
        ({"target_bits": 5, "do_qat": True}, "Remove it, or target_bits"),
        ({"quant_type": "Q4_K_M", "export_format": "awq"}, "cannot hold q4_k_m. Use gguf"),
        ({"quant_type": "Q6_K", "group_size": 32}, "has groups of its own"),
    ],
)
def test_a_mix_that_cannot_be_made_is_refused(keys, message, quant):
    quant.use(tiny.model(**WIDE))
    assert message in quant.run(2, **keys)
    assert not quant.out.exists()


def test_sensitivity_step_limits_the_rows_that_are_measured(quant, monkeypatch):
    def measure(self, rows):
        counts.append(len(rows))
        return stock_measure(self, rows)

    counts, stock_measure = [], Sensitivity.measure
    monkeypatch.setattr(Sensitivity, "measure", measure)
    quant.use(tiny.model(**WIDE))
    keys = {"target_bits": 7.5, "group_size": 32, "do_gptq": True, "gptq_step": 3}
    for batches in (1, 3):
        quant.export(**keys, per_device_train_batch_size=1, sensitivity_step=batches)
    assert counts == [1, 3]
