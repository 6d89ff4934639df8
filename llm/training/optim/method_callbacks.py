"""The callbacks of tuning methods that act before a step: LISA, BAdam and LoRA-GA."""

import itertools
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.nn import functional as F
from transformers import TrainerCallback

from llm.arguments import ModelArgument
from llm.data.stream import first_examples
from llm.errors import InputError
from llm.modeling.tuners import layer_schedule, lora_init

if TYPE_CHECKING:
    from llm.training.trainer import SFTTrainer


def method_callbacks(trainer: "SFTTrainer") -> Iterator[TrainerCallback]:
    args = trainer.origin.args
    if args and args.switches_layers:
        yield LayerSwitch(trainer.model, args, trainer.settings.seed)
    if args and args.lora_init == "lora_ga":
        yield LoraGaStart(trainer, args)


class LayerSwitch(TrainerCallback):
    """Freezes the layers whose turn it is not. Between steps, all count as trained."""

    def __init__(self, model: Any, args: ModelArgument, seed: int) -> None:
        self.args, self.seed = args, seed
        self.layers = layer_schedule.trained_by_layer(model, args)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        step = state.global_step
        active = layer_schedule.active_layers(self.args, len(self.layers), step, self.seed)
        # BAdam starts each turn with new moments, even on the same layer.
        starts_anew = self.args.use_badam and not step % self.args.badam_switch_interval
        for number, weights in enumerate(self.layers):
            for weight in weights:
                weight.requires_grad_(number in active)
                if number not in active or starts_anew:
                    kwargs["optimizer"].state.pop(weight, None)

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        for weights in self.layers:
            for weight in weights:
                weight.requires_grad_(True)

    on_train_end = on_step_end


class LoraGaStart(TrainerCallback):
    """Sets the adapter's first values, from the stock model's gradient on a few examples."""

    def __init__(self, trainer: "SFTTrainer", args: ModelArgument) -> None:
        self.trainer, self.args = weakref.proxy(trainer), args  # a cycle would keep the model

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        model, gamma = self.trainer.model, self.args.lora_ga_stable_gamma
        is_new = not any(w.any() for name, w in model.named_parameters() if ".lora_B." in name)
        if is_new and not state.global_step:
            model.eval()
            lora_init.init_from_gradients(model, self._backward, gamma)
            model.zero_grad()
            self.trainer.parallel.broadcast_weights()

    def _backward(self) -> None:
        trainer, length = self.trainer, self.args.lora_ga_max_length
        data, device = first_examples(trainer.train_dataset), trainer.runner.device
        order = np.random.default_rng(trainer.settings.seed).permutation(len(data))
        examples = (data.example(int(index))[:length] for index in order)
        learned = (example for example in examples if example.supervised[1:].any())
        if not (chosen := list(itertools.islice(learned, self.args.lora_ga_samples))):
            raise InputError(f"No reply begins within lora_ga_max_length = {length}. Raise it.")
        count = sum(int(example.supervised[1:].sum()) for example in chosen)
        for example in chosen:
            tokens = torch.tensor(example.tokens, dtype=torch.long, device=device)
            is_target = torch.tensor(example.supervised[1:], dtype=torch.bool, device=device)
            with trainer.runner.precision.autocast(device):
                logits = trainer.model(input_ids=tokens[None], use_cache=False).logits[0, :-1]
            loss = F.cross_entropy(
                logits[is_target].float(), tokens[1:][is_target], reduction="sum"
            )
            (loss / count).backward()
