"""What we are compared with: stock transformers and PEFT, on one padded batch."""

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import TrainerCallback

from llm.arguments import DataArgument, TrainingArguments
from llm.data import Examples
from llm.modeling.hub.hub_kernels import refusing_downloads
from llm.modeling.tuners.lora import lora_targets
from llm.training import SFTTrainer


def with_lora(model, **options):
    options = {"target_modules": lora_targets(model, None)[0], "r": 4, "lora_alpha": 12} | options
    options["fan_in_fan_out"] = model.config.model_type == "gpt2"
    with refusing_downloads():
        adapted = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **options))
    with torch.no_grad():  # with B at zero, A would get no gradient to compare
        for name, weight in adapted.named_parameters():
            if "lora_B" in name:
                weight.normal_(std=0.05)
    return adapted


def padded(rows, device="cpu"):
    def column(values, filler):
        return pad_sequence([torch.tensor(v) for v in values], True, filler).to(device)

    return {
        "input_ids": column([row["input_ids"] for row in rows], 0),
        "labels": column([row["labels"] for row in rows], -100),
        "attention_mask": column([[1] * len(row["labels"]) for row in rows], 0),
    }


def gradients(model):
    return {n: p.grad.clone() for n, p in model.named_parameters() if p.grad is not None}


def stock_step(model, rows):
    model.train()
    loss = model(**padded(rows, model.device), use_cache=False).loss
    loss.backward()
    found = gradients(model)
    model.zero_grad()
    return loss.item(), found


class Gradients(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.found = gradients(model)


def one_step_trainer(model, rows, folder, data=None, **arguments):
    """A trainer whose one step takes all the rows, and leaves the weights as they are."""
    arguments = {
        "per_device_train_batch_size": len(rows),
        "device": "cpu",
        "max_steps": 1,
    } | arguments
    args = TrainingArguments(
        output_dir=folder,
        overwrite_output_dir=True,
        learning_rate=0,
        max_grad_norm=0,
        save_strategy="no",
        disable_tqdm=True,
        **arguments,
    )
    return SFTTrainer(
        model, args, train_dataset=Examples.from_rows(rows, DataArgument(**data or {}))
    )


def run_step(trainer):
    trainer.add_callback(capture := Gradients())
    return trainer.train().training_loss, capture.found


def assert_same_step(ours, stock, tolerance=1e-5):
    (loss, found), (stock_loss, expected) = ours, stock
    assert abs(loss - stock_loss) <= tolerance * stock_loss
    assert found.keys() == expected.keys()
    whole = torch.cat([gradient.flatten() for gradient in expected.values()]).norm()
    for name, gradient in expected.items():
        # A key bias has no gradient in exact arithmetic, so its own size is only rounding.
        is_void = gradient.norm() < 1e-6 * whole
        size = whole if is_void else gradient.norm()
        assert (found[name] - gradient).norm() <= tolerance * size, name
