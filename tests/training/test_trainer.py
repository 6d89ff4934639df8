"""The public trainer, used from Python."""

import json
import shutil
import subprocess
import sys

import peft
import pytest
import torch
import transformers

from llm.arguments import DataArgument, ModelArgument, TrainingArguments
from llm.data import load_splits
from llm.errors import InputError
from llm.modeling import devices, load_model, load_tokenizer, precision
from llm.training import SFTTrainer
from tests.support import stock, tiny

READER = """
import sys, torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

found = {}
for folder in sys.argv[2:]:
    loader = AutoPeftModelForCausalLM if folder.endswith("lora") else AutoModelForCausalLM
    chat = [{"role": "user", "content": "Where is my kettle?"}]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]
    stops = GenerationConfig.from_pretrained(folder).eos_token_id
    capping = {"attn_implementation": "eager"} if "gemma2-" in folder else {}  # SDPA may not cap
    model = loader.from_pretrained(folder, **capping).eval()
    found[folder] = ids, model(ids).logits.detach(), stops
assert "llm" not in sys.modules
torch.save(found, sys.argv[1])
"""


def build(model_dir, data_dir, output, lora=False, trainer=SFTTrainer, callbacks=(), **keys):
    model_args = ModelArgument(model_name_or_path=model_dir, lora=lora)
    args = TrainingArguments(output_dir=output, **{"learning_rate": 0.01, "device": "cpu"} | keys)
    tokenizer = load_tokenizer(model_args)
    splits = load_splits(DataArgument(dataset_name_or_path=data_dir), tokenizer)
    return trainer(
        load_model(model_args, args),
        args,
        train_dataset=splits["train"],
        eval_dataset=splits["dev"],
        processing_class=tokenizer,
        callbacks=callbacks,
    )


def test_results_load_without_us_and_give_the_same_logits(data_dir, tmp_path):
    trainers = {}
    for family in ("llama", "qwen3", "gemma2", "gemma3", "mixtral", "gpt2", "opt", "bloom"):
        tiny.model(family).save_pretrained(tmp_path / family)
        tiny.tokenizer().save_pretrained(tmp_path / family)
        for method in ("full", "lora"):
            folder = tmp_path / f"{family}-{method}"
            trainer = build(tmp_path / family, data_dir, folder, method == "lora")
            trainer.train()
            trainer.save_model()
            trainers[str(folder)] = family, trainer
    subprocess.run([sys.executable, "-c", READER, "found.pt", *trainers], cwd=tmp_path, check=True)

    chat = [{"role": "user", "content": "Where is my kettle?"}]
    for folder, (ids, logits, stops) in torch.load(tmp_path / "found.pt").items():
        family, trainer = trainers[folder]
        assert ids[0].tolist() == trainer.processing_class.apply_chat_template(chat)["input_ids"]
        assert torch.equal(logits, trainer.model.eval()(ids).logits), folder
        assert not torch.allclose(logits, tiny.model(family).eval()(ids).logits, atol=1e-3)
        assert stops[0] == trainer.processing_class.convert_tokens_to_ids("<|im_end|>")


def test_a_whole_run_follows_the_stock_trainer(tmp_path):
    rows, ours, theirs = tiny.token_rows(), tiny.model(), tiny.model()
    shared = {"max_steps": 5, "learning_rate": 1e-3, "warmup_steps": 2, "weight_decay": 0.5}
    shared |= {"lr_scheduler_type": "cosine", "max_grad_norm": 0.5, "save_strategy": "no"}
    shared |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    args = TrainingArguments(output_dir=tmp_path / "ours", device="cpu", **shared)
    loss = SFTTrainer(ours, args, train_dataset=rows).train().training_loss
    args = transformers.TrainingArguments(tmp_path / "theirs", use_cpu=True, **shared)
    trainer = transformers.Trainer(theirs, args, stock.padded, rows)
    assert loss == pytest.approx(trainer.train().training_loss, rel=1e-5)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("lora", "keys", "frozen", "trainable"),
    [
        (True, {"bf16": True}, {torch.bfloat16}, torch.float32),
        (True, {"bf16": True, "fp16_opt_level": "O1"}, {torch.float32}, torch.float32),
        (False, {"bf16": True}, set(), torch.float32),
        (False, {"pure_bf16": True}, set(), torch.bfloat16),
    ],
)
def test_weights_precision(
    lora, keys, frozen, trainable, model_dir, data_dir, tmp_path, monkeypatch
):
    monkeypatch.setattr(precision, "has_native_bf16", lambda device: True)
    trainer = build(model_dir, data_dir, tmp_path, lora, **keys)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before
    assert {p.dtype for p in trainer.model.parameters() if not p.requires_grad} == frozen
    assert {p.dtype for p in trainer.model.parameters() if p.requires_grad} == {trainable}


def test_callbacks_and_overrides_work_as_in_the_parent(model_dir, data_dir, tmp_path):
    class Ascending(SFTTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return -super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    early = [transformers.EarlyStoppingCallback(2)]
    keys = {"evaluation_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    keys["metric_for_best_model"] = "ppl"
    trainer = build(model_dir, data_dir, tmp_path, False, Ascending, early, max_steps=9, **keys)
    assert isinstance(trainer, transformers.Trainer)
    assert trainer.train().global_step == 3 and trainer.state.best_global_step == 1


def test_devices(monkeypatch, model_dir, data_dir, tmp_path, caplog):
    monkeypatch.setattr(devices, "device_counts", lambda: {"cuda": 2})
    chosen = [str(devices.choose_device(name)) for name in ("auto", "gpu", "cuda:1", "cpu")]
    assert chosen == ["cuda:0", "cuda:0", "cuda:1", "cpu"]
    for absent in ("cuda:2", "mps"):
        with pytest.raises(InputError, match="It has cpu, cuda:0, cuda:1"):
            devices.choose_device(absent)
    monkeypatch.setattr("llm.training.startup_warnings.device_counts", lambda: {"cpu": 2})
    build(model_dir, data_dir, tmp_path)
    assert "--nproc_per_node 2" in caplog.text


def test_saving_never_replaces_other_work(model_dir, data_dir, tmp_path):
    trained = build(model_dir, data_dir, tmp_path / "run", lora=True, save_strategy="no")
    trained.train()
    trained.save_model()
    fresh = build(model_dir, data_dir, tmp_path / "run", save_strategy="no")
    for attempt in (fresh.save_model, fresh.save_results, fresh.save_state, fresh.train):
        with pytest.raises(InputError, match=r"holds a (training|finished) run"):
            attempt()
    with pytest.raises(InputError, match="did not write"):
        trained.save_model(shutil.copytree(model_dir, tmp_path / "theirs"))

    trained.save_model(tmp_path / "export")
    trained.save_model(tmp_path / "export")  # its own
    with pytest.raises(InputError, match="set overwrite_output_dir"):
        fresh.save_model(tmp_path / "export")
    fresh = build(model_dir, data_dir, tmp_path / "run", overwrite_output_dir=True)
    for result in ("run", "run/../run"):
        with pytest.raises(InputError, match="holds a training run"):
            fresh.save_model(tmp_path / result)
    fresh.save_model(tmp_path / "export")
    assert not list((tmp_path / "export").glob("adapter*"))


def test_the_parents_habits_leave_a_folder_that_is_ours(model_dir, data_dir, tmp_path):
    for _ in range(2):
        trainer = build(model_dir, data_dir, tmp_path, overwrite_output_dir=True)
        metrics = trainer.train().metrics
        trainer.processing_class.save_pretrained(tmp_path)
        trainer.save_metrics("train", metrics)
        trainer.save_state()
        trainer.evaluate(tiny.token_rows(), ignore_keys=["logits"])
        trainer.save_results()
        trainer.save_model()
    record = json.loads((tmp_path / "run.json").read_text())
    assert record["results"]["eval_samples"] == record["data"]["dev"]["examples"] == 8
    assert (
        transformers.TrainerState.load_from_json(tmp_path / "trainer_state.json").global_step == 3
    )


def test_what_would_only_half_apply_is_refused(model_dir, data_dir, tmp_path):
    trainer = build(model_dir, data_dir, tmp_path)
    trainer.args.per_device_train_batch_size = 1
    with pytest.raises(InputError, match="per_device_train_batch_size was changed"):
        trainer.train()
    build(model_dir, data_dir, tmp_path).train()
    with pytest.raises(InputError, match="exists already"):
        build(model_dir, data_dir, tmp_path).train(resume_from_checkpoint=False)

    model = stock.with_lora(tiny.model())
    model.get_decoder().norm.weight.requires_grad_()
    with pytest.raises(InputError, match="modules_to_save"):
        stock.one_step_trainer(model, tiny.token_rows(), tmp_path)


def test_an_adapter_keeps_resized_embeddings(model_dir, data_dir, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(model_dir)
    model.resize_token_embeddings(tiny.VOCABULARY + 8)
    trainer = stock.one_step_trainer(stock.with_lora(model), tiny.token_rows(), tmp_path)
    trainer.train()
    trainer.save_model()
    base = transformers.AutoModelForCausalLM.from_pretrained(model_dir)
    torch.manual_seed(1)
    base.resize_token_embeddings(tiny.VOCABULARY + 8)
    ids = torch.tensor([[5, tiny.VOCABULARY + 1]])
    reloaded = peft.PeftModel.from_pretrained(base, tmp_path)
    assert torch.equal(reloaded(ids).logits, trainer.model(ids).logits)


@pytest.mark.parametrize("data", [5, "train.json"])
def test_data_that_is_not_rows_is_refused(data, tokenizer, tmp_path):
    args = TrainingArguments(output_dir=str(tmp_path), device="cpu")
    with pytest.raises(InputError, match="The train data must be rows"):
        SFTTrainer(tiny.model(), args, train_dataset=data, processing_class=tokenizer)
