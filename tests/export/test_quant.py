"""The `quant` command: its methods, its arguments, and what it reports and refuses."""

import json
import math
import weakref

import pytest
import torch

from llm import run_finetune
from llm.arguments import ModelArgument
from llm.arguments.paths import PACKAGE_DIR
from llm.export.source_model import SourceModel
from llm.families.table import MODEL_SPECS
from quantization import hidden_states
from quantization.driver import LayerwiseDriver
from quantization.grid import Grid
from quantization.recipe import Gptq, Recipe, Shift, Smooth
from tests.conftest import shared_file
from tests.support import tiny
from tests.support.quant_job import (
    BALANCED,
    INT4,
    INT8,
    TOKENS,
    W8A8,
    distance,
    load,
    logits,
    with_outliers,
)

GPTQ, AWQ, STATIC = {"do_gptq": True}, {"do_awq": True}, {"do_ptq": True}
STATIC |= {"act_quant_method": "avg", "smooth": False}
PIECEWISE = STATIC | {"smooth": True, "smooth_piecewise_search": True, "smooth_k_piece": 2}
PIECEWISE["skip_list_names"] = "mlp,layers.1"
VARIANTS = [
    ("opt", {"do_layer_norm_before": False, "activation_function": "gelu"}),
    ("bloom", {"apply_residual_connection_post_layernorm": True}),
    ("llama", {"attention_bias": True, "mlp_bias": True}),
]
VARIANTS += [(name, {}) for name in ("qwen3_5_text", "olmo3", "ernie4_5", "ministral3")]


def drive(quant, recipe, rows=TOKENS):
    """The driver after a run on the fixture's model, which has scored the rows too."""
    source = SourceModel(
        ModelArgument(model_name_or_path=str(quant.keys["model_name_or_path"])), "cpu", ()
    )
    driver = LayerwiseDriver(source.plan, recipe, source.read, torch.device("cpu"), torch.float32)
    assert len(list(driver.run(list(rows), 1, list(rows)))) == 3
    return driver


def scored(driver, quantized=True):
    return torch.stack([pair[quantized] for pair in driver.logits()])


@pytest.mark.parametrize(("family", "changes"), [(name, {}) for name in tiny.CONFIGS] + VARIANTS)
def test_shift_and_smooth_keep_each_familys_function(family, changes, quant):
    model = quant.use(tiny.model(family, **changes))
    driver = drive(quant, Recipe(None, shift=Shift(2, True), smooth=Smooth(2, True)))
    assert distance(scored(driver, quantized=False), model) < 1e-5
    assert 0 < distance(scored(driver), scored(driver, quantized=False)) < 1e-5


@pytest.mark.parametrize("rounds_head", [False, True])
def test_scoring_swaps_the_outer_weights_only_if_they_changed(rounds_head, quant, monkeypatch):
    model = quant.use(tiny.model(tie_word_embeddings=False))
    driver = drive(quant, Recipe(None, grids={"lm_head": Grid(4)} if rounds_head else {}))
    loads, holding = [], driver.holding
    monkeypatch.setattr(driver, "holding", lambda outer: loads.append(1) or holding(outer))
    before, after = map(torch.stack, zip(*driver.logits(), strict=True))
    assert len(loads) == (2 * len(TOKENS) if rounds_head else 1)
    assert distance(before, model) < 1e-5 and torch.equal(before, after) != rounds_head
    assert all(weight.is_meta for weight in driver.model.parameters())


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_each_familys_export_computes_what_the_run_scored(family, quant):
    model = quant.use(tiny.model(family))
    text = quant.folder / "text.txt"
    text.write_text("Where is my parcel? It was due on Monday.")
    keys = {"gptq_correction": True, "auto_clip": True, "group_size": 8, "max_samples": 3}
    keys["readers"] = "sculler" if family == "gpt2" else "transformers"
    folder = quant.export(**GPTQ | AWQ | keys, do_eval=True, eval_dataset=text)
    tokens, record = torch.tensor([tiny.tokenizer().encode(text.read_text())]), quant.record()
    packed, unpacked = load(folder), load(folder, dequantize=True)
    for prefix, each in {"float_": model, "": packed}.items():
        loss = each(tokens, labels=tokens).loss.item()
        assert record["results"][f"{prefix}eval_loss"] == pytest.approx(loss, abs=1e-4)
    assert distance(packed, unpacked) < 1e-5
    assert 0 < distance(packed, model) < 0.5
    matrices = sum(weight.ndim > 1 for weight in model.parameters())
    experts = sum(3 * len(w) - 2 for n, w in model.named_parameters() if n.endswith("s.down_proj"))
    found = record["quantization"]
    assert len(found["errors"]) + len(found["left_float"]) == matrices + experts


def test_a_model_that_was_trained_with_a_balancing_loss_exports_alike(quant):
    exports = []
    for is_balanced in (False, True):
        quant.use(tiny.model("mixtral", output_router_logits=is_balanced))
        folder = quant.export(**GPTQ, group_size=8, do_eval=True, readers="transformers")
        config = json.loads((folder / "config.json").read_text())
        assert config["output_router_logits"] == is_balanced
        exports.append((quant.weights(), quant.record()["results"]["eval_loss"]))
    assert exports[0] == exports[1]


def test_correction_keeps_the_calibration_rows_nearer_to_the_float_model(quant):
    quant.use(tiny.model(intermediate_size=96))  # wide enough to be corrected by its outputs
    rows = list(torch.randint(tiny.VOCABULARY, (4, 200)))
    errors = []
    for corrects_earlier_error in (False, True):
        driver = drive(
            quant,
            Recipe(Grid(4, 16), gptq=Gptq(4, corrects_earlier_error=corrects_earlier_error)),
            rows,
        )
        errors.append(distance(scored(driver), scored(driver, quantized=False)))
    assert errors[1] < 0.95 * errors[0]


def test_a_wrong_table_is_caught(quant, monkeypatch):
    monkeypatch.setitem(MODEL_SPECS, "llama", MODEL_SPECS["gemma"])
    assert "changed what model.layers.0 computes" in quant.run(2, **AWQ)


@pytest.mark.parametrize("family", ["llama", "cohere", "gpt2"])
def test_kept_states_save_products_and_change_nothing(family, quant, monkeypatch):
    from torch.utils.flop_counter import FlopCounterMode

    quant.use(tiny.model(family))
    recipe, results = Recipe(Grid(4, 16), gptq=Gptq(2, corrects_earlier_error=True)), []
    for limit in (0, 2**30):
        monkeypatch.setattr(hidden_states, "_KEPT_BYTES", limit)
        with FlopCounterMode(display=False) as counter:
            driver = drive(quant, recipe)
        results.append((scored(driver), counter.get_total_flops()))
    assert torch.equal(results[0][0], results[1][0]) and results[1][1] < results[0][1]


def test_only_one_layers_floats_are_alive(quant, monkeypatch):
    quant.use(tiny.model(num_hidden_layers=4))
    read, earlier, alive = SourceModel.read, [], []

    def watched(self, number):
        alive.append(sum(storage() is not None for storage in earlier))
        tensors = read(self, number)
        if number is not None:
            earlier.extend(weakref.ref(each.untyped_storage()) for each in tensors.values())
        return tensors

    monkeypatch.setattr(SourceModel, "read", watched)
    quant.export(**GPTQ | AWQ, gptq_correction=True, do_eval=True)
    assert len(earlier) == 36 and not any(alive)


def test_each_method_beats_plain_rounding(quant):
    quant.keys |= {"dataset_name_or_path": "sculler:samples/chat", "max_length": 256}
    text = (PACKAGE_DIR / "samples/chat/dev.json").read_text()
    tokens = torch.tensor([tiny.tokenizer().encode(text)[:512]]).view(2, -1)

    def error(keys):
        return distance(load(quant.export(**keys))(tokens).logits, model(tokens).logits)

    model = quant.use(tiny.model())
    assert error(GPTQ) < error(INT4)
    model = quant.use(with_outliers(tiny.model()))
    assert error(AWQ | {"symmetric": True}) < 0.6 * error(INT4)
    assert error(GPTQ | AWQ) < 0.6 * error(GPTQ)
    assert error(STATIC | BALANCED) < 0.5 * error(STATIC)
    assert error(W8A8) < 0.5 * error(W8A8 | {"smooth": False})


@pytest.mark.parametrize(
    ("base", "changes"),
    [
        (INT4, ["symmetric=false", "group_size=8", "weight_quant_method=abs_max_channel_wise"]),
        (INT8, ["weight_quant_method=groupwise", "save_dtype=bfloat16", "skip_list_names=q_proj"]),
        (INT4 | {"auto_clip": True}, ["autoclip_step=1"]),
        (STATIC, ["ptq_step=1", "act_quant_method=abs_max", "act_quant_method=dynamic"]),
        (STATIC | {"shift": True}, ["shift_step=1", "shift_sampler=none", "shift_all_linears=1"]),
        (STATIC | {"smooth": True}, ["smooth_step=1", "smooth_alpha=0.8", "smooth_all_linears=1"]),
        (PIECEWISE, ["smooth_k_piece=3", "smooth_sampler=multi_step", "smooth_piecewise_search=0"]),
        (AWQ, ["awq_step=1", "smooth_step=1", "auto_clip=1"]),
        (GPTQ, ["gptq_act_order=0", "gptq_damping=0.1", "gptq_correction=0", "auto_clip=0"]),
        ({"target_bits": 7.5}, ["target_bits=8"]),
        (GPTQ | {"gptq_step": 1}, ["gptq_step=2", "seed=1", "per_device_train_batch_size=1"]),
    ],
)
def test_each_argument_changes_the_weights(base, changes, quant):
    quant.keys["readers"] = "sculler"
    quant.export(**base)
    weights = quant.weights()
    for change in changes:
        key, value = change.split("=")
        quant.export(**base | {key: value})
        assert quant.weights() != weights, change


def test_the_search_for_fewer_pieces_tries_each_count(quant, monkeypatch):
    counts = []
    monkeypatch.setattr(
        "quantization.algorithms.scale_search._pieces", lambda values, k: counts.append(k) or []
    )
    quant.export(**PIECEWISE)
    quant.export(**PIECEWISE, smooth_search_piece=True)
    assert counts == [2, 1, 2]


def test_what_a_run_reports(quant):
    folder = quant.export(**STATIC, do_eval=True, do_predict=True, skip_list_names="o_proj")
    record = quant.record()
    results, found = record["results"], record["quantization"]
    assert results["size_bytes"] == (folder / "model.safetensors").stat().st_size
    assert f"on test: {results['float_test_ppl']:.3f} -> {results['test_ppl']:.3f}" in quant.printed
    assert "stay float: model.embed_tokens, model.layers.*.self_attn.o_proj (2)" in quant.printed
    assert (found["bits"], found["activations"], found["methods"]) == (8, "static", ["ptq"])
    assert "has 6 examples, not 32 batches of 2" in record["fallbacks"][0]

    name = "model.layers.1.mlp.up_proj"
    layer, exact = load(folder).get_submodule(name), tiny.model().get_submodule(name).weight
    error = ((layer.weight - exact).norm() / exact.norm()).item()
    assert found["errors"][name]["weight"] == pytest.approx(error, rel=1e-3)
    weights, inputs = (
        json.loads((folder / f"{n}_scales.json").read_text()) for n in ("weight", "act")
    )
    assert weights[f"{name}.weight_quanter"] == pytest.approx(
        exact.abs().amax(1).tolist(), rel=1e-4
    )
    assert inputs[f"{name}.activation_quanter"] == pytest.approx(
        127 * layer.input_step.scale.item()
    )

    scoring = {"do_ptq": None, "model_name_or_path": folder, "output_dir": folder / "scores"}
    assert run_finetune.main(quant.argv(**scoring, do_eval=True)) == 0
    again = quant.record(folder / "scores")["results"]
    assert again["eval_loss"] == pytest.approx(results["eval_loss"], abs=5e-3)


def test_a_large_rise_names_a_better_recipe(quant, monkeypatch):
    monkeypatch.setattr("llm.export.scores._LARGE_RISE", -0.5)
    quant.export(**INT4, do_eval=True)
    assert "Use do_gptq with auto_clip" in quant.record()["fallbacks"][-1]


def test_the_export_generates_and_is_scored_on_benchmarks(quant):
    (quiz := quant.folder / "quiz.csv").write_text("Why?,a,b,c,d,A\n")
    tasks = json.dumps({"task": "mmlu", "data_path": str(quiz), "num_fewshot": 0})
    generating = {"eval_with_do_generation": True, "save_generation_output": True}
    folder = quant.export(**INT8, do_eval=True, eval_tasks=tasks, max_new_tokens=3, **generating)
    assert {"eval_rouge1", "eval_mmlu_acc", "eval_ppl"} <= quant.record()["results"].keys()
    assert len((folder / "generated_output.json").read_text().splitlines()) == 5


def test_calibration_takes_a_quant_split_or_running_text(quant):
    tiny.write_rows(quant.folder / "data/train.json", [{"src": "a", "tgt": "b"}] * 3)
    tiny.write_rows(quant.folder / "data/quant.json", [{"text": "Hello"}])
    quant.export(**GPTQ, dataset_name_or_path=quant.folder / "data", gptq_damping=1e-12)
    assert quant.record()["quantization"]["calibration"]["examples"] == 1
    assert "raised the damping of 14 layers" in quant.printed
    (text := quant.folder / "book.txt").write_text("Call me, maybe.\n\n" * 40)
    quant.export(**GPTQ, dataset_name_or_path=text, max_length=16)
    assert quant.record()["quantization"]["calibration"] == {"examples": 6, "tokens": 96}


def test_plain_rounding_needs_no_data_and_names_what_does_not_apply(quant):
    keys = {"learning_rate": 0.1, "gptq_step": 3, "lora_rank": 4, "zero_padding": True}
    quant.export(**INT4, dataset_name_or_path=None, **keys)
    (warning,) = [line for line in quant.printed.splitlines() if "do not apply" in line]
    assert all(name in warning for name in (*keys, "max_samples", "per_device_train_batch_size"))
    assert "Groups are of 16, since 128 does not divide" in quant.record()["fallbacks"][0]
    assert "dry run" in quant.run(**GPTQ, dry_run=True, output_dir=quant.folder / "dry")
    assert not (quant.folder / "dry").exists()


@pytest.mark.parametrize("keys", [AWQ | GPTQ, STATIC | BALANCED])
def test_an_unused_expert_is_rounded_plainly_and_listed(keys, quant):
    quant.use(tiny.model("mixtral", num_local_experts=16))
    data = tiny.write_rows(quant.folder / "rows.json", [{"text": "Hi"}])
    folder = quant.export(**keys, dataset_name_or_path=data)
    unreached = quant.record()["quantization"]["unreached"]
    assert len(unreached) >= 2 * 3 * 8 and all(".experts." in name for name in unreached)
    assert f"No calibration token reached {len(unreached)} layers" in quant.printed
    assert logits(load(folder)).isfinite().all()


def test_overflowing_inputs_name_their_layer_and_leave_nothing(quant):
    model = tiny.model()
    model.model.layers[1].post_attention_layernorm.weight.data[0] = 1e30
    quant.use(model)
    assert "inputs of model.layers.1.mlp.gate_proj are not finite" in quant.run(2, **GPTQ)
    model.model.layers[1].mlp.up_proj.weight.data[0, 0] = math.nan
    quant.use(model)
    assert "up_proj.weight is not finite" in quant.run(2, **INT4)
    assert not quant.out.exists()


@pytest.mark.parametrize("keys", [INT4 | {"group_size": -1}, GPTQ | {"group_size": -1}, INT8])
def test_odd_widths_survive(keys, quant):
    model = quant.use(tiny.model(hidden_size=96, intermediate_size=203))
    assert distance(load(quant.export(**keys)), model) < 0.9
    assert quant.config()["quant_method"] == "compressed-tensors"
    assert ("not gptq: it packs 8" in quant.printed) == ("do_gptq" in keys)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "Set do_ptq, do_gptq, do_awq or do_qat"),
        (GPTQ | {"group_size": 32}, "48 inputs of model.layers.0.mlp.down_proj. These fit every "
         "layer: 16, 8, 4, 2, -1"),
        (GPTQ | {"dataset_name_or_path": None}, "dataset_name_or_path is required"),
        (GPTQ | {"do_train": True}, "Train first"),
        (GPTQ | {"lora": True}, "Name a saved one in lora_path"),
        (GPTQ | {"do_qat": True}, "Remove it, or do_gptq"),
        (GPTQ | {"skip_list_names": "donw"}, "no layer's name holds 'donw'"),
        (GPTQ | {"skip_list_names": "proj"}, "No linear layer is left"),
        (INT8 | {"export_format": "awq"}, "has only 4 bits"),
        (STATIC | {"quant_type": "a8w8", "export_format": "gptq"}, "holds weights alone"),
        (INT4 | {"group_size": 8, "weight_quant_method": "abs_max_channel_wise"}, "contradict"),
        (INT4 | {"export_format": "gguf", "symmetric": False}, "symmetric groups of 32"),
        ({"do_ptq": True, "quant_type": "float16"}, "is for export_format gguf"),
        ({"do_qat": True, "lora": True, "use_dora": True}, "cannot be combined with use_dora"),
        ({"do_qat": True, "peft_method": "lokr"}, "cannot be combined with peft_method"),
    ],
)  # fmt: skip
def test_faults_are_found_before_anything_is_written(keys, message, quant):
    assert message in quant.run(2, **keys)
    assert not quant.out.exists()


@pytest.mark.parametrize(
    ("family", "keys", "message"),
    [
        ("mixtral", GPTQ, "The export is compressed-tensors, not gptq"),
        ("mixtral", INT4 | {"skip_list_names": "w2,lm_head"}, "MoE experts stay float"),
        ("bloom", AWQ, "The export is compressed-tensors, not awq"),
        ("mpt", AWQ, "do_awq does nothing"),
    ],
)
def test_surprises_are_told_before_starting(family, keys, message, quant):
    quant.use(tiny.model(family))
    assert message in quant.run(**keys, dry_run=True)


def test_an_export_is_replaced_only_when_asked(quant):
    folder = quant.export(**STATIC)
    assert "overwrite_output_dir" in quant.run(2, **GPTQ)
    assert "holds this run's model" in quant.run(2, **GPTQ, model_name_or_path=folder)
    quant.run(**GPTQ, overwrite_output_dir=True)
    assert quant.config()["quant_method"] == "gptq" and not (folder / "act_scales.json").exists()


@pytest.mark.thorough
def test_finetune_hands_each_of_paddlenlps_quantizing_configs_over(quant):
    files = sorted(shared_file("configs/paddlenlp").glob("*.json"))
    files = [f for f in files if {"do_ptq", "do_gptq"} & json.loads(f.read_text()).keys()]
    quant.use(tiny.model(num_hidden_layers=1))
    for file in files:
        out = quant.folder / file.stem
        assert run_finetune.main([str(file), *quant.argv(output_dir=out, max_samples=2)]) == 0
        results = quant.record(out)["results"]
        assert results["eval_loss"] == pytest.approx(results["float_eval_loss"], abs=0.2)
    assert len(files) == 8
