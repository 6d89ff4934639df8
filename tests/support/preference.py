"""Small preference runs whose first step is away from the reference, so that no loss is trivial."""

import copy

import torch
from transformers import TrainerCallback

from llm.arguments import DataArgument, TrainingArguments
from llm.data import load_splits
from llm.training import SFTTrainer
from tests.support import tiny

_WORDS = ["order", "team", "lamp", "kettle", "is", "was", "the", "my", "late", "twice", "urgent"]


def text(seed, length):
    picks = torch.randint(len(_WORDS), (length,), generator=torch.Generator().manual_seed(seed))
    return " ".join(_WORDS[pick] for pick in picks)


def pairs(count=4):
    return [
        {
            "prompt": text(n, 12 + 3 * (n % 4)),
            "chosen": " " + text(100 + n, 2 + n % 5),
            "rejected": " " + text(200 + n, 6 - n % 3),
        }
        for n in range(count)
    ]


def ratings(count=4):
    return [
        {"prompt": pair["prompt"], "completion": pair["chosen"], "label": n % 3 != 1}
        for n, pair in enumerate(pairs(count))
    ]


@torch.no_grad()
def move(model):
    """Changes the trainable weights, in the same way each time."""
    generator = torch.Generator().manual_seed(1)
    for weight in model.parameters():
        if weight.requires_grad:
            weight += 0.02 * torch.randn(weight.shape, generator=generator)
    return model


def moved(model):
    return move(copy.deepcopy(model))


class MovesWeights(TrainerCallback):
    """The reference has been scored by the time that training begins."""

    def on_train_begin(self, args, state, control, model, **_):
        move(model)


def preference_trainer(model, rows, folder, stage, data=None, moves=True, **keys):
    """Its one step takes all the rows, and leaves the weights as they are."""
    data_args = DataArgument(**{"plain_text_prompts": True} | (data or {}))
    train = load_splits(data_args, tokenizer := tiny.tokenizer(), data=rows, stage=stage)["train"]
    defaults = {"per_device_train_batch_size": len(train), "max_steps": 1, "learning_rate": 0}
    defaults |= {"max_grad_norm": 0, "logging_steps": 1, "save_strategy": "no", "device": "cpu"}
    args = TrainingArguments(
        stage=stage,
        output_dir=folder,
        overwrite_output_dir=True,
        disable_tqdm=True,
        **defaults | keys,
    )
    callbacks = [MovesWeights()] if moves else []
    return SFTTrainer(
        model, args, train_dataset=train, processing_class=tokenizer, callbacks=callbacks
    )
