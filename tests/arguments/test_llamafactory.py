"""LLaMA-Factory's configs, and the spellings of ms-swift, Megatron and transformers."""

import dataclasses
import json
import logging
import sys

import pytest
import yaml
from safetensors.torch import load_file

from llm import cli
from llm.arguments.base import Arguments, option
from llm.arguments.commands.finetune import FINETUNE_CLASSES, parse_finetune
from llm.arguments.compat.translation import KEYS, RULES
from llm.arguments.parsing import parser
from llm.errors import InputError
from llm.reporting import plots
from tests.conftest import shared_file
from tests.support.processes import Process

DATA = "sculler:samples/tickets"
BASE = {"model_name_or_path": "a/b", "dataset": DATA, "output_dir": "out", "do_train": True}
# `stage` is our key too, so it takes another to mark a config as LLaMA-Factory's.
ITS_OWN = {"stage": "sft", "mix_strategy": "concat"}
EXAMPLE = """
### method
stage: sft
finetuning_type: lora
lora_rank: 16
lora_target: all
template: qwen3_nothink
cutoff_len: 512
max_samples: 1000
plot_loss: true
save_only_model: false
report_to: none  # choices: [none, wandb]
learning_rate: 1.0e-4
ddp_timeout: 180000000
resume_from_checkpoint: null
"""


class Parsed:
    def __init__(self, argv):
        self.groups = parse_finetune(argv)
        self.unused = dict(pair for group in self.groups for pair in group.unused())
        self.values = {k: v for group in self.groups for k, v in vars(group).items()}

    def has(self, **wanted):
        assert {key: self.values[key] for key in wanted} == wanted
        return self


@pytest.fixture
def parse(tmp_path):
    def parse(*flags, text="", **keys):
        (tmp_path / "run.yaml").write_text(yaml.safe_dump(BASE | keys, sort_keys=False) + text)
        return Parsed([str(tmp_path / "run.yaml"), *flags])

    return parse


def test_a_yaml_file_gets_its_defaults_and_says_so_once(parse, caplog):
    caplog.set_level(logging.INFO, "llm")
    found = parse(text=EXAMPLE).has(lora=True, max_length=512, base_template="qwen3_nothink")
    found.has(recompute=True, num_train_epochs=3, long_rows="balance", max_samples=1000)
    assert list(found.unused) == ["ddp_timeout"]
    assert (
        caplog.text.count("its defaults apply") == 1 and "cutoff_len as max_length" in caplog.text
    )


@pytest.mark.parametrize(
    ("keys", "wanted"),
    [
        ({}, {"lora": True, "lora_alpha": None, "neftune": False}),
        ({"finetuning_type": "full"}, {"lora": False, "freeze_trainable_layers": None}),
        ({"finetuning_type": "freeze"}, {"lora": False, "freeze_trainable_layers": 2}),
        (
            {"finetuning_type": "freeze", "freeze_extra_modules": "norm"},
            {"additional_target": ["norm"]},
        ),
        ({"use_llama_pro": True}, {"lora": True, "freeze_trainable_layers": 2}),
        ({"use_rslora": True, "lora_rank": 16}, {"rslora": True, "lora_alpha": 32}),
        ({"use_rslora": True, "lora_alpha": 3}, {"lora_alpha": 3}),
        ({"pissa_init": True}, {"pissa": True, "pissa_iter": 16, "lora_alpha": 16}),
        ({"use_badam": True, "finetuning_type": "full"}, {"use_badam": True, "lora": False}),
        ({"pissa_init": True, "pissa_iter": -1}, {"pissa_iter": 0}),
        ({"loraplus_lr_ratio": 16}, {"lora_plus_scale": 16}),
        ({"adapter_name_or_path": "a/c"}, {"lora_path": "a/c", "lora": True}),
        ({"neftune_noise_alpha": 5}, {"neftune": True}),
        ({"neftune_noise_alpha": 0}, {"neftune": False}),
        (
            {"use_galore": True, "galore_layerwise": True},
            {"lora": False, "galore_rank": 16, "galore_scale": 2},
        ),
        ({"use_galore": True, "galore_layerwise": True}, {"galore_optim_per_parameter": True}),
        ({"quantization_bit": 4}, {"weight_quantize_algo": "nf4", "weight_double_quant": True}),
        (
            {"quantization_bit": 4, "quantization_type": "fp4", "double_quantization": False},
            {"weight_quantize_algo": "fp4", "weight_double_quant": False},
        ),
        (
            {"quantization_bit": 8, "quantization_method": "bnb"},
            {"weight_quantize_algo": "weight_only_int8"},
        ),
        (
            {"add_special_tokens": "[start],[end]", "add_tokens": "x"},
            {"new_special_tokens": ["[start]", "[end]"], "new_tokens": ["x"]},
        ),
        ({"resize_vocab": True}, {"additional_target": ["embed_tokens", "lm_head"]}),
        ({"disable_gradient_checkpointing": True}, {"recompute": False}),
        (
            {"disable_gradient_checkpointing": False, "gradient_checkpointing": False},
            {"recompute": True},
        ),
        ({"label_smoothing_factor": 0.0, "eval_on_each_dataset": True}, {"lora": True}),
        ({"use_reentrant_gc": True}, {"recompute_use_reentrant": True}),
        ({"flash_attn": "fa2"}, {"use_flash_attention": True}),
        ({"packing": True}, {"zero_padding": True}),
        ({"neat_packing": True, "packing": False}, {"zero_padding": True}),
        ({"streaming": True, "max_steps": 9}, {"lazy": True, "num_train_epochs": 1}),
        ({"dataset": "a,b", "mix_strategy": "interleave_over"}, {"dataset_weights": [1, 1]}),
        (
            {"dataset": "a,b", "mix_strategy": "interleave_over", "interleave_probs": "0.2,0.8"},
            {"dataset_weights": [0.2, 0.8]},
        ),
        ({"template": "empty"}, {"chat_template": "none", "base_template": None}),
        ({"do_eval": True}, {"evaluation_strategy": "no"}),
        ({"eval_strategy": "epoch", "compute_accuracy": True}, {"do_eval": True}),
        ({"warmup_steps": 0.1}, {"warmup_steps": 0, "warmup_ratio": 0.1}),
        ({"use_cpu": True}, {"device": "cpu"}),
        ({"stage": "pt"}, {"train_on_prompt": True, "zero_padding": True, "lora": True}),
        (
            {"finetuning_type": "oft", "oft_block_size": 8, "oft_target": "q_proj"},
            {"peft_method": "oft", "peft_kwargs": {"oft_block_size": 8}, "lora_target": ["q_proj"]},
        ),
        ({"use_muon": True, "use_dft_loss": True}, {"optim": "muon", "token_weighting": "dft"}),
        ({"tokenized_path": "saved", "moe_aux_loss_coef": 0.1}, {"router_aux_loss_coef": 0.1}),
        (
            {"optim": "galore_adafactor", "optim_args": "rank=4", "optim_target_modules": "mlp"},
            {"use_galore": True, "optim": "adafactor", "galore_rank": 4, "galore_target": ["mlp"]},
        ),
        # Its defaults give way to our keys.
        ({"prefix_tuning": True}, {"lora": False}),
        ({"llamapro_num_new_blocks": 2}, {"lora": False}),
        (
            {"gradient_checkpointing_kwargs": {"use_reentrant": 1}},
            {"recompute_use_reentrant": True},
        ),
        ({"gradient_checkpointing": False}, {"recompute": False}),
        ({"src_length": 9}, {"long_rows": "truncate"}),
        ({"do_train": False, "do_predict": True}, {"lora": False, "recompute": False}),
    ],
)
def test_keys_and_defaults_take_effect_and_none_is_called_unused(parse, keys, wanted, monkeypatch):
    monkeypatch.setattr("llm.arguments.methods.bitsandbytes_fault", lambda subject: None)
    assert parse(**ITS_OWN | keys).has(**wanted).unused == {}


def test_later_flags_win_in_either_spelling(parse):
    flags = ["--no_lora", "--max_length", "64", "--no_recompute", "--max_steps", "2"]
    parse(*flags, text=EXAMPLE).has(lora=False, max_length=64, recompute=False, num_train_epochs=1)
    parse("cutoff_len=32", "finetuning_type=full", text=EXAMPLE).has(max_length=32, lora=False)
    parse("--packing", "--no_streaming", zero_padding=False).has(zero_padding=True, lazy=False)


def test_a_borrowed_key_leaves_our_config_its_meaning(parse):
    ours = {"lora": False, "recompute": False, "num_train_epochs": 1, "long_rows": None}
    parse("--cutoff_len", "64", "--template", "qwen").has(max_length=64, **ours)
    parse(dataset=None, dataset_name_or_path=DATA, cutoff_len=64).has(**ours)
    parse(neftune_noise_alpha=3, use_galore=True).has(neftune=False, galore_rank=128, **ours)
    parse("--pissa_init").has(lora_alpha=16, pissa_iter=16, recompute=False)
    parse(pissa=True).has(lora_alpha=None, pissa_iter=0)
    parse(stage="sft").has(**ours)
    parse(cutoff_len=64).has(lora=True, recompute=True)


def test_ms_swifts_keys_are_plain_aliases(parse):
    keys = {"lora_lr_ratio": 4, "lora_target_modules": ["ALL"], "use_rslora": True}
    found = parse(**keys, adalora_target_r=5, adalora_deltaT=3, galore_update_proj_gap=7)
    found.has(lora_plus_scale=4, lora_target=["all"], rslora=True, lora_alpha=None, recompute=False)
    found.has(lora_rank=5, adalora_interval=3, galore_update_interval=7)


def test_megatrons_way_to_recompute_turns_it_on(parse):
    selective = {"recompute": True, "recompute_granularity": "core_attn"}
    parse("--recompute-granularity", "selective").has(**selective)
    parse("--recompute-activations").has(**selective)
    parse("--recompute-method", "uniform").has(recompute=True)
    parse("--recompute-method", "uniform", recompute=False).has(recompute=False)
    parse(recompute_granularity="core_attn").has(recompute=False)  # PaddleNLP's


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"stage": "ppo"}, "stage = 'ppo': this version has no PPO"),
        ({"stage": "stf"}, "stage = 'stf': must be one of sft"),
        ({"use_asft_loss": True}, "has no ASFT loss"),
        ({"nproc_per_node": 2, "context_parallel_size": 2}, "has no context parallelism"),
        ({"badam_mode": "ratio"}, "this version has no BAdam mode but layer"),
        ({"fp8": True}, "this version has no FP8 training"),
        ({"num_beams": 4}, "no beam search"),
        ({"adapter_name_or_path": "a,b"}, "one adapter"),
        ({"quantization_bit": 3}, "must be one of 4, 8"),
        ({"quantization_bit": 8, "quantization_method": "hqq"}, "Use bnb"),
        ({"dataset": "a,b", "mix_strategy": "interleave_under"}, "Use interleave_over"),
        ({"finetuning_type": "full", "lora": True}, "finetuning_type and lora contradict"),
        ({"cutof_len": 4}, "Did you mean cutoff_len"),
        # Faults name the key that was typed.
        ({"cutoff_len": "long"}, r"cutoff_len \(max_length\) = 'long': must be a whole"),
        ({"streaming": True}, r"streaming \(lazy\) does not count"),
        (
            {"streaming": True, "max_samples": 4},
            r"max_samples cannot be combined with streaming \(lazy\)",
        ),
        ({"adapter_name_or_path": "./nowhere"}, r"adapter_name_or_path \(lora_path\) = "),
        ({"quantization_bit": 8, "finetuning_type": "full"}, r"quantization_bit \(.*quantizes"),
    ],
)
def test_refusals(parse, keys, message):
    with pytest.raises(InputError, match=message):
        parse(**ITS_OWN | keys)


def test_harmless_keys_are_named_unless_off(parse, monkeypatch):
    on = {"use_unsloth": True, "save_only_model": True, "use_fast_tokenizer": False}
    off = {key: not value for key, value in on.items()} | {"use_badam": False, "fsdp": ""}
    assert parse(**ITS_OWN, **off).unused == {}
    on |= {
        "deepspeed": "z3.json",
        "pref_beta": 0.1,
        "export_dir": "merged",
        "flash_attn": "disabled",
    }
    on |= {
        "length_penalty": 0.7,
        "max_length": 9,
        "freeze_trainable_layers": 2,
        "freeze_extra_modules": "a",
    }
    found = parse(**ITS_OWN, cutoff_len=64, **on)
    found.has(output_dir="out", max_length=64, freeze_trainable_layers=None)
    assert found.unused.keys() == on.keys()
    monkeypatch.setenv("WORLD_SIZE", "2")
    zero = {"stage": 3, "offload_optimizer": {"device": "cpu"}}
    parse(deepspeed=json.dumps({"zero_optimization": zero})).has(sharding="stage3 offload")
    parse(fsdp="shard_grad_op auto_wrap").has(sharding="stage2")


def test_its_generation_keys_are_ours(parse):
    found = parse(**ITS_OWN, predict_with_generate=True, do_sample=True, top_p=0.7, num_beams=1)
    found.has(eval_with_do_generation=True, save_generation_output=True, top_k=50, top_p=0.7)


def test_the_tables_hide_no_field_and_name_only_real_ones():
    fields = {field.name for cls in FINETUNE_CLASSES for field in dataclasses.fields(cls)}
    assert not KEYS.keys() & (fields | RULES.keys())
    shared = "stage warmup_steps pissa_iter master_port quant_type optim optim_args"
    shared += " optim_target_modules reward_funcs scale_rewards"
    assert RULES.keys() & fields == {*shared.split()}
    assert set(KEYS.values()) <= fields | {"hub_token"}


def test_no_secret_is_shown(job):
    secrets = ("hf_hub_token", "ms_hub_token", "om_hub_token", "swanlab_api_key")
    printed = job.run(dry_run=True, **dict.fromkeys(secrets, "SECRET"))
    assert "ms_hub_token" in printed and "SECRET" not in printed


def test_a_file_of_flags(tmp_path):
    lines = ["# it's a run", *(f"--{key} {value} \\" for key, value in BASE.items())]
    lines += [
        "--finetuning_type lora --packing  # packs",
        "--default_system 'Be #1.' --run_name a#b",
    ]
    (file := tmp_path / "run.args").write_bytes("\r\n".join(lines).encode())
    found = Parsed([str(file), "--seed", "3"])
    found.has(lora=True, zero_padding=True, default_system="Be #1.", run_name="a#b", seed=3)
    file.write_text("--hf_hub_token 'SECRET")
    with pytest.raises(InputError, match=r"run\.args: no closing quotation\. Quote"):
        Parsed([str(file)])


@dataclasses.dataclass(kw_only=True)
class Merging(Arguments):
    model_name_or_path: str | None = option(None, "")
    lora_path: str | None = option(None, "")
    output_dir: str | None = option(None, "")
    save_dtype: str = option("auto", "")
    device: str = option("auto", "")
    max_shard_size: float = option(50.0, "")


def test_a_gptq_export_file_quantizes(quant):
    data = quant.keys["dataset_name_or_path"] / "train.json"
    keys = {"model_name_or_path": str(quant.keys["model_name_or_path"]), "template": "qwen"}
    keys |= {"export_dir": str(quant.out), "export_size": 5, "export_device": "cpu"}
    keys |= {"export_quantization_bit": 8, "export_quantization_dataset": str(data)}
    (file := quant.folder / "gptq.yaml").write_text(yaml.safe_dump(keys))
    assert cli.main(["quant", str(file), "export_quantization_nsamples=3"]) == 0
    found = quant.record()["quantization"]
    assert (found["format"], found["bits"], found["calibration"]["examples"]) == ("gptq", 8, 3)


def test_a_full_model_is_exported_without_an_adapter(model_dir, tmp_path):
    keys = {"model_name_or_path": str(model_dir), "template": "qwen", "infer_dtype": "bfloat16"}
    (file := tmp_path / "export.yaml").write_text(yaml.safe_dump(keys))
    assert cli.main(["merge", str(file), f"export_dir={tmp_path}/out"]) == 0
    before, after = (load_file(f / "model.safetensors") for f in (model_dir, tmp_path / "out"))
    assert before.keys() == after.keys()
    assert all(after[name].equal(weight.bfloat16()) for name, weight in before.items())


def test_do_predict_scores_eval_dataset(job, data_dir, tmp_path):
    job.keys |= {"dataset_name_or_path": None, "eval_dataset": data_dir / "dev.json"}
    job.run(do_train=False, do_eval=True, output_dir=tmp_path / "scored")
    assert "eval_dataset (" not in job.run(do_train=False, do_predict=True)
    assert job.record()["results"]["test_loss"] == pytest.approx(
        job.record(tmp_path / "scored")["results"]["eval_loss"]
    )


def test_an_export_file_translates_for_a_command_that_merges(tmp_path, caplog):
    def parse(**more):
        keys = {"adapter_name_or_path": "lora", "template": "qwen", "finetuning_type": "lora"}
        (file := tmp_path / "merge.yaml").write_text(yaml.safe_dump(keys | more))
        with parser.parsing([Merging], [str(file)]) as ((found,), _, _):
            return found

    found = parse(export_dir="merged", export_legacy_format=False)
    assert found == Merging(lora_path="lora", output_dir="merged", device="cpu", max_shard_size=5)
    assert "finetuning_type, template (this command has no use for it)" in caplog.text
    found = parse(export_size=2, export_device="auto", infer_dtype="float16")
    assert (found.max_shard_size, found.device, found.save_dtype) == (2, "auto", "float16")
    with pytest.raises(InputError, match=r"export_legacy_format.*no format but safetensors"):
        parse(export_legacy_format=True)


def test_a_real_runs_flags_run_to_the_end(model_dir, data_dir, tmp_path, monkeypatch):
    flags = shared_file("configs/llamafactory/qwen_lora_sft.args")
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    (tmp_path / "data").mkdir()
    catalog = {"documents": {"file_name": str(data_dir / "train.json")}}
    (tmp_path / "data/dataset_info.json").write_text(json.dumps(catalog))
    monkeypatch.chdir(tmp_path)
    sizes = [f"--model_name_or_path={model_dir}", "--max_steps=2", "--eval_steps=1"]
    run = Process(cli.main, ["finetune", str(flags), *sizes])
    assert run.result() == 0, run.printed
    out = tmp_path / "checkpoints/qwen-lora"
    record = json.loads((out / "run.json").read_text())
    assert (record["status"], record["progress"]["step"]) == ("finished", 2)
    assert record["model"]["adapter"]["alpha"] == 64 and "eval_accuracy" in record["results"]
    assert record["arguments"]["recompute"] and list(tmp_path.glob("**/offline-run-*"))
    assert len(list(out.glob("training_*.png"))) == 3
    assert "do not apply" not in run.printed


def test_plot_loss_draws_what_was_logged(job, monkeypatch):
    drawn, draw = {}, plots._draw

    def watch(curves, label, path, **options):
        drawn[path.name] = curves
        draw(curves, label, path, **options)

    monkeypatch.setattr(plots, "_draw", watch)
    printed = job.run(plot_loss=True, max_steps=2, do_eval=True, ddp_timeout=5, scale_loss=2)
    history = job.record()["history"]
    for name, key in {"loss": "logged", "eval_loss": "all dev data"}.items():
        logged = {entry["step"]: entry[name] for entry in history if name in entry}
        assert drawn[f"training_{name}.png"] == {key: logged} and list(logged) == [1, 2]
        assert (job.out / f"training_{name}.png").read_bytes().startswith(b"\x89PNG")
    (warning,) = [line for line in printed.splitlines() if "do not apply" in line]
    assert "ddp_timeout" in warning and "scale_loss" in warning


def test_a_long_log_gets_a_mean_that_passes_over_gaps(monkeypatch, tmp_path):
    drawn = {}
    monkeypatch.setattr(plots, "_draw", lambda curves, *_, **__: drawn.update(curves))
    log = [{"step": step, "loss": step % 3} for step in range(40)]
    plots.plot_loss([*log, {"step": 40, "loss": float("inf")}], tmp_path)
    assert drawn["mean of 3 logs"] == dict.fromkeys(range(1, 39), 1)


def test_plot_loss_says_what_it_lacks(parse, monkeypatch, tmp_path, caplog):
    plots.plot_loss([{"step": 2, "train_loss": 1.0}], tmp_path)
    assert "Lower logging_steps" in caplog.text and not list(tmp_path.glob("*.png"))
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(InputError, match="pip install matplotlib"):
        parse(plot_loss=True)
