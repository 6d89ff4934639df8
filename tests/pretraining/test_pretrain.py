"""Pre-training, from our own keys and from Megatron's and PaddleNLP's."""

import json
import math

import numpy as np
import pytest
import torch
from safetensors.torch import load
from transformers import AutoModelForCausalLM

from llm import cli
from llm.arguments import TrainingArguments
from llm.arguments.commands.pretrain import CorpusArgument, parse_pretrain
from llm.arguments.commands.reference import configs_of
from llm.modeling.precision import Precision
from llm.modeling.runner import Runner
from llm.objectives.criterion import Criterion
from llm.pretraining.preflight import prepare
from llm.pretraining.steps import WindowCollator
from tests.checkpoint.test_resume import stop_at
from tests.conftest import shared_file
from tests.support import tiny

SMALL = "--num_layers 2 --hidden_size 32 --num_attention_heads 4 --num_query_groups 2"


def logged(record, key):
    return [log[key] for log in record["history"] if key in log]


def test_the_steps_are_those_of_a_plain_loop(pretrain):
    pretrain.run(max_steps=4, lr_scheduler_type="constant", max_grad_norm=0)
    prepared = prepare(parse_pretrain(pretrain.argv(output_dir=pretrain.out / "unused")))
    model, losses = prepared.load(), []
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0)
    for step in range(4):
        samples = prepared.splits["train"].samples(range(4 * step, 4 * step + 4))
        tokens = torch.tensor(np.array([np.concatenate(sample) for sample in samples], np.int64))
        (loss := model(tokens, labels=tokens).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert logged(pretrain.record(), "loss") == pytest.approx(losses, abs=1e-4)
    assert losses[0] == pytest.approx(math.log(512), abs=0.1) and losses[-1] < losses[0] - 0.2
    assert logged(pretrain.record(), "consumed_tokens") == [96, 192, 288, 384]


def test_flags_make_the_model_that_they_describe(pretrain):
    flags = {"add_qkv_bias": True, "untie_embeddings_and_output_weights": True}
    flags |= {"init_method_std": 0.5, "norm_init_weight": 0.3, "multiple_of": 40}
    printed = pretrain.run(**flags, learning_rate=0, do_eval=True, do_predict=True, peak_tflops=1)
    model = AutoModelForCausalLM.from_pretrained(pretrain.out)
    assert (model.config.model_type, model.config.intermediate_size) == ("qwen2", 120)
    mlp = model.model.layers[1].mlp
    assert mlp.up_proj.weight.std().item() == pytest.approx(0.5, rel=0.1)
    assert mlp.down_proj.weight.std().item() == pytest.approx(0.25, rel=0.1)
    assert model.lm_head.weight.std().item() == pytest.approx(0.5, rel=0.1)
    assert not torch.equal(mlp.up_proj.weight, model.model.layers[0].mlp.up_proj.weight)
    assert model.model.norm.weight.tolist() == pytest.approx([0.3] * 32)
    assert "TFLOP/s/device" in printed and "MFU" in printed
    assert {"eval_loss", "test_loss", "train_mfu"} <= pretrain.record()["results"].keys()


@pytest.mark.parametrize("family", ["gpt2", "mixtral", "bloom", "lfm2"])
def test_any_models_config_starts_from_scratch(pretrain, family, tmp_path):
    tiny.model(family).config.save_pretrained(tmp_path / family)
    sizes = dict.fromkeys(("num_layers", "hidden_size", "num_attention_heads", "num_query_groups"))
    pretrain.run(**sizes, model_name_or_path=tmp_path / family, max_steps=4)
    losses = logged(pretrain.record(), "loss")
    assert losses[-1] < losses[0] < 7


def test_a_run_resumes_in_the_middle_of_its_ramp(pretrain, tmp_path):
    pretrain.keys |= {"max_steps": None, "train_samples": 50, "gradient_accumulation_steps": None}
    pretrain.keys |= {"global_batch_size": 8, "rampup_batch_size": "2,2,18", "warmup_samples": 8}
    pretrain.keys |= {"rampup_save_interval": 2, "save_steps": 7, "min_learning_rate": 0.001}
    stop_at(pretrain, 3)
    assert "at step 3" in pretrain.run()
    pretrain.run(output_dir=tmp_path / "unbroken")
    assert pretrain.weights() == pretrain.weights(tmp_path / "unbroken")
    record = pretrain.record()
    assert logged(record, "consumed_samples") == [2, 4, 6, 10, 14, 20, 28, 36, 44]
    assert pretrain.checkpoints() == [2, 3, 4, 6, 7, 9]
    rates = logged(record, "learning_rate")
    assert rates[:4] == pytest.approx([0, 0.0025, 0.005, 0.0075])
    assert rates[-1] == pytest.approx(0.001 + 0.009 * (50 - 36) / 42)


def test_text_and_its_indexed_files_train_alike(pretrain, corpus, model_dir, tmp_path):
    flags = [f"--input={corpus}", f"--output_prefix={tmp_path}/data/a", "--append_eod"]
    assert cli.main(["preprocess", *flags, f"--tokenizer_name_or_path={model_dir}"]) == 0
    pretrain.run()
    pretrain.run(input_dir=tmp_path / "data", output_dir=tmp_path / "indexed")
    assert pretrain.weights() == pretrain.weights(tmp_path / "indexed")
    blend = f"3 {corpus} 1 {tmp_path}/data/a_text_document"
    pretrain.run(input_dir=blend, output_dir=tmp_path / "blend")
    parts = pretrain.record(tmp_path / "blend")["data"]["train"]["data_sets"].values()
    assert [part["share"] for part in parts] == [0.75, 0.25]
    (tmp_path / "less.jsonl").write_text("".join(corpus.read_text().splitlines(True)[:64]))
    both = json.dumps([str(corpus), str(tmp_path / "less.jsonl")])
    pretrain.run(input_dir=both, output_dir=tmp_path / "sized")
    parts = pretrain.record(tmp_path / "sized")["data"]["train"]["data_sets"].values()
    assert [part["share"] for part in parts] == pytest.approx([0.8, 0.2], abs=0.02)
    small = {"tokenizer_name_or_path": None, "vocab_size": 100, "output_dir": tmp_path / "small"}
    assert "the vocabulary only 128" in pretrain.run(2, **small, input_dir=tmp_path / "data")


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_documents_may_be_kept_apart(family):
    runner = Runner(model := tiny.model(family), Precision())
    args = CorpusArgument(reset_attention_mask=True, reset_position_ids=True, eod_mask_loss=True)
    sample = [np.array([5, 6, 7, 0]), np.array([8, 9, 0]), np.array([10, 11])]
    with runner.active():
        loss = Criterion(runner, TrainingArguments()).loss(
            WindowCollator(args, runner.flat, 0, end=0)([sample])
        )
    each = [torch.tensor(piece)[None] for piece in sample]
    wanted = sum(model(x, labels=x).loss * (x.numel() - 1) for x in each)
    assert loss.item() == pytest.approx(wanted.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"max_steps": None}, "Set max_steps or train_samples"),
        ({"global_batch_size": 5}, "global_batch_size = 5"),
        ({"rampup_batch_size": "1,2,9"}, "never land on 4"),
        ({"split": "1", "do_eval": True}, "gives dev no share"),
        ({"num_attention_heads": 5}, "each of 5 heads"),
        ({"input_dir": "nowhere"}, "is not a file, a folder, or the prefix"),
        ({"lora": True}, "the weights are random"),
    ],
)
def test_faults_come_before_the_first_step(pretrain, keys, message):
    assert message in pretrain.run(2, **keys)
    assert not pretrain.out.exists()


def test_aquilas_own_flags(corpus, tokenizer, tmp_path, monkeypatch, capsys):
    config = str(shared_file("configs/megatron/aquila_34b.args"))
    monkeypatch.chdir(tmp_path)
    assert cli.main(["pretrain", config, "--dry_run"]) == 0
    assert "33,694,636,032 parameters" in capsys.readouterr().out

    (tmp_path / "tokenizer").mkdir()
    tokenizer.backend_tokenizer.model.save("tokenizer")
    (tmp_path / "tokenizer/special_tokens.txt").write_text("</s>\n")
    sizes = f"{SMALL} --multiple-of 16 --vocab-size 501 --seq-length 16 --train-samples 20"
    sizes += " --global-batch-size 4 --rampup-batch-size 2 2 6 --lr-warmup-samples 4"
    assert cli.main(["pretrain", config, f"--data-path={corpus}", *sizes.split()]) == 0
    record = json.loads((tmp_path / "checkpoints/aquila-34b/run.json").read_text())
    assert logged(record, "consumed_samples") == [2, 4, 6, 10, 14, 18]


def train_small(config, model_dir, corpus, out, *more):
    flags = [f"--model_name_or_path={model_dir}", f"--tokenizer_name_or_path={model_dir}"]
    flags += [f"--input_dir={corpus}", f"--output_dir={out}", "--max_seq_length=16", "--device=cpu"]
    assert cli.main(["pretrain", str(config), *flags, "--max_steps=2", *more]) == 0
    return load((out / "model.safetensors").read_bytes())


def test_paddlenlps_configs(model_dir, corpus, tmp_path):
    configs = sorted(shared_file("configs/paddlenlp").glob("*pretrain*.json"))
    assert len(configs) == 5
    for config in configs:
        sizes = ["--gradient_accumulation_steps=1", "--per_device_train_batch_size=2"]
        assert train_small(config, model_dir, corpus, tmp_path / config.stem, *sizes)


@pytest.mark.parametrize("config", [c for c in configs_of("pretrain") if "qwen" in c])
def test_the_shipped_qwen_configs(config, model_dir, corpus, tmp_path):
    assert train_small(config, model_dir, corpus, tmp_path / "out", "--global_batch_size=8")


def test_the_shipped_aquila_config(capsys):
    config = "sculler:config/aquila/pretrain_34b.json"
    assert cli.main(["pretrain", config, "--dry_run"]) == 0
    assert "33,694,636,032 parameters" in capsys.readouterr().out


def test_the_small_configs_follow_each_other(model_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tokenizer = f"--tokenizer_name_or_path={model_dir}"
    flags = {"preprocess": [tokenizer], "pretrain": [tokenizer, "--max_steps=2"], "convert": []}
    for verb, more in flags.items():
        assert cli.main([verb, f"sculler:config/smollm/{verb}.json", *more]) == 0
    assert len(list(tmp_path.glob("checkpoints/smollm_megatron/release/*"))) == 4
