"""Scripts in the style of transformers' and TRL's guides, with only the trainer's class changed."""

import itertools
import sys

import pytest
import torch
import transformers
from huggingface_hub import constants
from peft import LoraConfig
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

from llm.arguments import DataArgument, ModelArgument
from llm.arguments import TrainingArguments as OurArguments
from llm.data import load_splits
from llm.errors import InputError
from llm.modeling import load_model
from llm.training import SFTTrainer
from tests.support import stock, tiny

datasets, trl = pytest.importorskip("datasets"), pytest.importorskip("trl")

COMMON = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_steps": 1}
COMMON |= {"max_steps": 3, "learning_rate": 0.01, "per_device_train_batch_size": 2}
COMMON |= {"per_device_eval_batch_size": 3, "eval_strategy": "steps", "eval_steps": 2}
PAIRS = [(f"Where is order {n}?" + " Hurry." * (n % 3), f"In depot {n % 4}.") for n in range(10)]


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("CI", "1")  # or TRL sends telemetry


def turns(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def language_modeling(trainer_class, name, out):
    """A collator, compute_metrics, early stopping and the best model."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    data = datasets.Dataset.from_dict({"text": [" ".join(pair) for pair in PAIRS]})
    data = data.map(lambda batch: tokenizer(batch["text"]), batched=True)

    def compute_metrics(result):
        predictions, labels = result.predictions[:, :-1], result.label_ids[:, 1:]
        return {"hits": (predictions == labels)[labels != -100].mean()}

    return trainer_class(
        AutoModelForCausalLM.from_pretrained(name),
        TrainingArguments(out, load_best_model_at_end=True, save_steps=2, **COMMON),
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        data,
        data.select(range(4)),
        processing_class=tokenizer,
        compute_metrics=compute_metrics,
        preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1),
        callbacks=[transformers.EarlyStoppingCallback(1)],
    )


def subclass(trainer_class, name, out):
    """Overrides of compute_loss, prediction_step, the sampler and log."""

    class Smoothed(trainer_class):
        def __init__(self, *args, smoothing, **kwargs):
            super().__init__(*args, **kwargs)
            self.smoothing = smoothing

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            outputs = model(**inputs)
            logits = outputs.logits[:, :-1].transpose(1, 2)
            loss = F.cross_entropy(logits, labels[:, 1:], label_smoothing=self.smoothing)
            return (loss, outputs) if return_outputs else loss

        def prediction_step(self, *args, **kwargs):
            loss, logits, labels = super().prediction_step(*args, **kwargs)
            return 2 * loss, logits, labels

        def _get_train_sampler(self, train_dataset=None):
            return torch.utils.data.SequentialSampler(self.train_dataset)

        def evaluate(self, *args, **kwargs):
            self.log({"smoothing": self.smoothing})
            return super().evaluate(*args, **kwargs)

    rows = tiny.token_rows()
    return Smoothed(
        model=AutoModelForCausalLM.from_pretrained(name),
        args=TrainingArguments(out, gradient_accumulation_steps=2, **COMMON),
        data_collator=stock.padded,
        train_dataset=rows,
        eval_dataset={"short": rows[:2], "long": rows[2:]},
        smoothing=0.2,
    )


def endless_stream(trainer_class, name, out):
    """An IterableDataset of packed rows, compute_loss_func, model_init and an optimizer's class."""

    class Endless(torch.utils.data.IterableDataset):
        def __iter__(self):
            return itertools.cycle(tiny.token_rows())

    def z_loss(outputs, labels, num_items_in_batch):
        logits = outputs.logits[0, :-1]
        loss = F.cross_entropy(logits, labels[0, 1:], reduction="sum") / num_items_in_batch
        return loss + 0.1 * logits.logsumexp(-1).square().mean()

    return trainer_class(
        model_init=lambda: AutoModelForCausalLM.from_pretrained(name),
        args=TrainingArguments(out, **COMMON),
        data_collator=transformers.DataCollatorWithFlattening(),
        train_dataset=Endless(),
        eval_dataset=tiny.token_rows(4),
        compute_loss_func=z_loss,
        optimizer_cls_and_kwargs=(torch.optim.SGD, {"lr": 0.1, "momentum": 0.9}),
    )


def trl_chats(trainer_class, name, out):
    """A model's name, a Dataset of messages, peft_config and SFTConfig."""
    data = datasets.Dataset.from_list([{"messages": turns(*pair)} for pair in PAIRS])
    return trainer_class(
        str(name),
        args=trl.SFTConfig(out, bf16=False, max_length=24, **COMMON),
        train_dataset=data,
        eval_dataset=data.select(range(4)),
        peft_config=LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"),
    )


def trl_completions(trainer_class, name, out):
    """Prompts and completions, with transformers' own arguments."""
    data = datasets.Dataset.from_list([{"prompt": q, "completion": f" {a}"} for q, a in PAIRS])
    return trainer_class(
        model=AutoModelForCausalLM.from_pretrained(name),
        args=TrainingArguments(out, **COMMON),
        train_dataset=data,
        eval_dataset=data.select(range(4)),
        processing_class=AutoTokenizer.from_pretrained(name),
    )


def figures(trainer):
    """Every logged number but the timings."""
    trainer.train()
    trainer.evaluate()
    trainer.save_model()
    logs = enumerate(trainer.state.log_history)
    timings = ("runtime", "per_second")
    return {(n, k): v for n, log in logs for k, v in log.items() if not k.endswith(timings)}


@pytest.mark.parametrize(
    "script", [language_modeling, subclass, endless_stream, trl_chats, trl_completions]
)
def test_a_script_gives_its_own_trainers_figures(script, model_dir, tmp_path, caplog):
    theirs = trl.SFTTrainer if script.__name__.startswith("trl") else transformers.Trainer
    expected = figures(script(theirs, model_dir, tmp_path / "theirs"))
    trainer = script(SFTTrainer, model_dir, tmp_path / "ours")
    assert isinstance(trainer, SFTTrainer) and isinstance(trainer, theirs)
    assert figures(trainer) == pytest.approx(expected, abs=1e-6)
    assert sum(key == "loss" for _, key in expected) == 3
    saved = [{f.name for f in (tmp_path / run).iterdir()} for run in ("theirs", "ours")]
    assert saved[0] == saved[1]
    assert caplog.text.count("With llm.arguments.TrainingArguments, it would skip padding") == 1


def test_the_parents_loop_takes_our_splits_and_saves_their_template(model_dir, data_dir, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(model_dir)
    data_args = DataArgument(dataset_name_or_path=data_dir, default_system="Be brief.")
    splits = load_splits(data_args, tokenizer)
    data = {"train_dataset": splits["train"], "eval_dataset": splits["dev"]}
    ours = SFTTrainer(tiny.model(), OurArguments(output_dir=tmp_path / "a", device="cpu"), **data)
    args = TrainingArguments(tmp_path / "b", **COMMON | {"per_device_eval_batch_size": 5})
    trainer = SFTTrainer(tiny.model(), args, processing_class=tokenizer, **data)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(ours.evaluate()["eval_loss"], rel=1e-5)
    trainer.save_model()
    assert "Be brief." in AutoTokenizer.from_pretrained(tmp_path / "b").chat_template
    with pytest.raises(InputError, match="save_results belongs to Sculler's own loop"):
        trainer.save_results()


def test_what_the_parents_loop_would_ignore_is_refused(model_dir, tmp_path, monkeypatch):
    args = TrainingArguments(tmp_path, use_cpu=True)
    model_args = ModelArgument(model_name_or_path=model_dir, lora=True, neftune=True)
    with pytest.raises(InputError, match="would ignore neftune"):
        SFTTrainer(load_model(model_args, OurArguments(output_dir=tmp_path, device="cpu")), args)
    with pytest.raises(InputError, match="args is a dict"):
        SFTTrainer(tiny.model(), {"max_steps": 1})
    monkeypatch.setitem(sys.modules, "trl", None)
    with pytest.raises(InputError, match="pip install trl"):
        SFTTrainer(str(model_dir), args)
