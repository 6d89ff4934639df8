"""The command, from arguments to results."""

import json
import shutil
import sys

import pytest
import torch
import transformers
from safetensors.torch import load, load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from llm import cli, run_finetune
from llm.modeling import precision
from llm.training import SFTTrainer
from tests.support import tiny
from tests.support.processes import Process, run_on_ranks


def test_a_tuned_model_stops_by_itself_where_pad_is_eos(job, tmp_path):
    rows = [{"src": f"order {n}?", "tgt": f"team {n}"} for n in range(4)]
    data = tiny.write_rows(tmp_path / "four.json", rows)
    job.run(dataset_name_or_path=data, chat_template="none", max_steps=60, fast_path=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.out)
    model = transformers.AutoModelForCausalLM.from_pretrained(job.out)
    tokens = model.generate(**tokenizer("order 2?", return_tensors="pt"), max_new_tokens=20)
    assert tokenizer.decode(tokens[0]) == "order 2?team 2<|endoftext|>"
    assert tokenizer.chat_template is None


def test_what_a_run_leaves_and_records(job):
    keys = {"lora": True, "lora_rank": 4, "do_eval": True, "do_predict": True, "run_group": "g"}
    printed = job.run(**keys, warmup_ratio=0.3, disable_tqdm=False)
    assert "tokens/s" in printed and "GiB" in printed and "6/6 [" in printed
    assert "scoring" in printed and "\x1b" not in printed and "Loading weights" not in printed
    assert {path.name for path in job.out.iterdir()} == {
        *("sculler-files.json", "base_weights.json", "README.md"),
        *("adapter_config.json", "adapter_model.safetensors", "generation_config.json"),
        *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "checkpoint-6"),
        *("run.json", "all_results.json", "trainer_state.json"),
    }
    record = job.record()
    results, train = record["results"], record["data"]["train"]
    assert (record["version"], record["status"]) == (1, "finished")
    assert (record["name"], record["group"], record["arguments"]["lora_rank"]) == ("out", "g", 4)
    assert (
        record["code"]["packages"]["torch"].partition("+")[0] == torch.__version__.partition("+")[0]
    )
    assert record["model"]["adapter"]["alpha"] == 8
    trained = sum(weight.numel() for weight in load(job.weights()).values())
    assert record["model"]["trainable_parameters"] == trained
    assert (train["rows_read"], train["tokens"]) == (22, results["train_tokens"])
    assert (results["train_samples"], results["eval_samples"], results["test_samples"]) == (
        22,
        5,
        3,
    )
    assert json.loads((job.out / "all_results.json").read_text()) == results
    assert [log["learning_rate"] for log in record["history"] if "loss" in log][:3] == [
        0,
        0.005,
        0.01,
    ]


def test_an_adapter_is_scored_and_trained_further(job, tmp_path):
    job.run(lora=True, lora_rank=4, lora_target="q_proj,v_proj", do_eval=True)
    loss, job.keys["lora_path"] = job.record()["results"]["eval_loss"], job.out
    job.run(do_train=False, do_eval=True, output_dir=tmp_path / "scored")
    assert job.record(tmp_path / "scored")["results"]["eval_loss"] == loss
    printed = job.run(do_eval=True, lora_rank=16, output_dir=tmp_path / "further")
    further = job.record(tmp_path / "further")
    assert further["results"]["eval_loss"] < loss and further["model"]["adapter"]["rank"] == 4
    assert "lora_rank (the adapter in lora_path has its own)" in printed

    weights = load_file(job.out / "adapter_model.safetensors")
    renamed = {name.replace("0.self_attn.q_", "0.self_attn.x_"): w for name, w in weights.items()}
    save_file(renamed, tmp_path / "further/adapter_model.safetensors")
    assert "does not fit" in job.run(2, lora_path=tmp_path / "further", output_dir=tmp_path / "x")


def test_faults_that_need_torch_come_together_before_weights_load(job, tmp_path, monkeypatch):
    monkeypatch.setattr("llm.modeling.load_model", None)
    (tmp_path / "bad.json").write_text('{"src": "a"}')
    keys = {"device": "npu:7", "lr_scheduler_type": "cosine_with_min_lr", "do_eval": True}
    keys |= {"lora": True, "lora_target": "q_proj,c_attn", "output_dir": tmp_path / "bad.json/x"}
    printed = job.run(2, dataset_name_or_path=tmp_path / "bad.json", **keys)
    expected = ["It has cpu", "min_lr", "no linear layer c_attn", "line 1", "no dev split"]
    assert [text for text in [*expected, "write to"] if text not in printed] == []


def test_broken_models_are_short_errors(job, model_dir, tmp_path):
    def refusal(change):
        folder = shutil.copytree(model_dir, tmp_path / change.__name__)
        change(folder)
        return job.run(2, model_name_or_path=folder)

    def no_tokenizer(folder):
        for file in folder.glob("tokenizer*"):
            file.unlink()

    def cut_weights(folder):
        (folder / "model.safetensors").write_bytes(b"cut")

    def missing_weight(folder):
        weights = load_file(model_dir / "model.safetensors")
        del weights["model.norm.weight"]
        save_file(weights, folder / "model.safetensors")

    def remote_code(folder):
        (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
        config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
        (folder / "config.json").write_text(json.dumps(config))

    def few_positions(folder):
        tiny.model("gpt2", n_positions=16).save_pretrained(folder)

    assert "tokenizer" in refusal(no_tokenizer)
    assert "Cannot load model_name_or_path" in refusal(cut_weights)
    assert "model.norm.weight" in refusal(missing_weight)
    assert "trust_remote_code" in refusal(remote_code) and not (tmp_path / "ran").exists()
    assert "(22 too long). Set long_rows to truncate" in refusal(few_positions)


def test_arguments_without_effect_share_one_warning(job):
    keys = {"sharding": "stage2", "tensor_parallel_degree": 4, "lora_rank": 8, "scale_loss": 2}
    keys |= {"eval_accumulation_steps": 16, "hidden_dropout_prob": 0.1, "sequence_parallel": True}
    (warning,) = [line for line in job.run(**keys).splitlines() if line.startswith("warning")]
    assert [key for key in keys if key not in warning] == []


def test_fallbacks_are_logged_and_recorded(job, model_dir, tmp_path, monkeypatch):
    monkeypatch.setattr(precision, "has_native_bf16", lambda device: False)
    tiny.model("bloom").save_pretrained(tmp_path / "bloom")
    keys = {"model_name_or_path": tmp_path / "bloom", "tokenizer_name_or_path": model_dir}
    printed = job.run(**keys, bf16=True, use_flash_attention=True)
    precise, padded, unfused = fallbacks = job.record()["fallbacks"]
    assert "computes in fp32" in precise and "padded batches" in padded
    assert unfused.startswith("use_flash_attention is not available")
    assert all(printed.count(fallback) == 1 for fallback in fallbacks)


@pytest.mark.parametrize(("asked", "saved"), [("auto", "bfloat16"), ("float32", "float32")])
def test_the_result_has_its_sources_dtype_and_checkpoints_fp32(job, asked, saved, tmp_path):
    tiny.model().bfloat16().save_pretrained(tmp_path / "half")
    tiny.tokenizer().save_pretrained(tmp_path / "half")
    job.run(model_name_or_path=tmp_path / "half", save_dtype=asked)
    final, exact = load(job.weights()), load(job.weights(job.out / "checkpoint-6"))
    assert {weight.dtype for weight in exact.values()} == {torch.float32}
    assert {weight.dtype for weight in final.values()} == {getattr(torch, saved)}
    step = 2**-7 if saved == "bfloat16" else 0  # to a neighbour, which may not be the nearer one
    torch.testing.assert_close(final, exact, rtol=step, atol=0, check_dtype=False)
    assert json.loads((job.out / "config.json").read_text())["dtype"] == saved


def test_benchmark_prints_its_speed_and_saves_no_model(job):
    printed = job.run(benchmark=True, save_strategy="no")
    speed = job.record()["results"]["train_tokens_per_second"]
    assert f"Effective_Tokens_per_second: {speed:.2f}\nBenchmark done." in printed
    assert not list(job.out.rglob("*.safetensors"))


def test_the_autotuner_needs_no_weights_and_writes_nothing(job, tmp_path, monkeypatch):
    tiny.model().config.save_pretrained(tmp_path / "bare")
    tiny.tokenizer().save_pretrained(tmp_path / "bare")
    step, lengths = SFTTrainer.training_step, set()

    def watched(self, model, batch, num_items_in_batch):
        lengths.add(batch.input_ids.numel())
        return step(self, model, batch, num_items_in_batch)

    monkeypatch.setattr(SFTTrainer, "training_step", watched)
    keys = {"model_name_or_path": tmp_path / "bare", "max_length": 128, "do_eval": True}
    printed = job.run(autotuner_benchmark=True, **keys)
    assert "step 5/5" in printed and "Benchmark done." in printed and "eval:" not in printed
    assert lengths == {2 * 128} and not list(job.out.glob("*"))


def test_logs_reach_tensorboard_and_wandb(job, tmp_path, monkeypatch):
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    started = job.start(report_to="tensorboard,wandb", logging_dir=tmp_path / "tb")
    assert started.result() == 0, started.printed
    events = EventAccumulator(str(tmp_path / "tb")).Reload()
    losses = [log["loss"] for log in job.record()["history"] if "loss" in log]
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(losses)
    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"train/tokens_per_second" in log.read_bytes() and b"lora_rank" in log.read_bytes()


def with_command_line(words, from_python):
    """Runs a command as a shell does, or as a user's script with flags of its own would."""
    sys.argv = ["sculler", *words]
    if not from_python:
        return cli.main()
    run_finetune.start(words[1:])
    return 0


@pytest.mark.parametrize("from_python", [False, True])
def test_tokens_do_not_reach_wandb(from_python, job, tmp_path, monkeypatch):
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    words = job.words(report_to="wandb", max_steps=1, hub_token="SECRET-1")
    started = Process(with_command_line, [*words, "--aistudio_token", "SECRET-2"], from_python)
    assert started.result() == 0, started.printed
    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"--report_to=wandb" in log.read_bytes()
    assert not [f for f in tmp_path.rglob("*") if f.is_file() and b"SECRET" in f.read_bytes()]


def test_two_processes_train_as_one_does(job, tmp_path):
    # 21 rows at 4 a step leave the second process nothing in the last step of an epoch.
    job.keys |= {"optim": "sgd", "learning_rate": 0.3, "do_eval": True, "save_steps": 5}
    rows = (job.keys["dataset_name_or_path"] / "train.json").read_text().splitlines()
    for split, chosen in {"train": rows[:21], "dev": rows[21:]}.items():
        tiny.write_rows(tmp_path / f"data/{split}.json", map(json.loads, chosen))
    job.keys |= {"dataset_name_or_path": tmp_path / "data", "num_train_epochs": 2}
    assert run_on_ranks(2, job.words(gradient_accumulation_steps=1)).count("step 12/12") == 1
    assert job.record()["hardware"]["devices"] == 2

    job.run(output_dir=tmp_path / "one")
    job.run(output_dir=tmp_path / "resumed", resume_from_checkpoint=job.out / "checkpoint-5")
    for folder in (tmp_path / "one", tmp_path / "resumed"):
        torch.testing.assert_close(load(job.weights()), load(job.weights(folder)))
        for key in ("train_loss", "train_tokens", "eval_loss", "eval_samples"):
            assert job.record()["results"][key] == pytest.approx(job.record(folder)["results"][key])


def test_padding_may_outrun_a_table_of_positions(job, model_dir, tmp_path):
    tiny.model("gpt2", n_positions=128).save_pretrained(tmp_path / "gpt2")
    job.keys |= {"model_name_or_path": tmp_path / "gpt2", "tokenizer_name_or_path": model_dir}
    job.run(pad_to_max_length=True, max_length=160, fast_path=False)
    assert job.record()["results"]["train_computed_tokens"] == 22 * 160


def test_a_run_that_only_scores_ignores_nothing_silently(job):
    job.keys |= {"do_train": False, "do_eval": True}
    assert "needs do_train" in job.run(2, resume_from_checkpoint="somewhere")
    (warning,) = [line for line in job.run().splitlines() if line.startswith("warning")]
    assert "learning_rate" in warning and "evaluation_strategy" not in warning
