"""Which of `transformers.Trainer`'s hooks our own loop calls. Any other is refused by name."""

import copy
import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

import transformers

from llm.data.batching.batches import Batch
from llm.errors import InputError
from llm.modeling.structure import unwrap_peft

_USE_PARENT = "pass transformers.TrainingArguments, and the trainer runs transformers' own loop"
# The parent's methods that may be overridden: our loop calls them, or only the user does.
_CALLED_METHODS = {
    *("train", "evaluate", "predict", "log", "compute_loss", "training_step"),
    *("create_optimizer", "create_scheduler", "create_optimizer_and_scheduler"),
    *("get_optimizer_cls_and_kwargs", "get_decay_parameter_names"),
    *("save_model", "save_metrics", "save_state", "log_metrics", "metrics_format", "push_to_hub"),
    *("add_callback", "pop_callback", "remove_callback", "get_total_train_batch_size"),
    *("get_num_trainable_parameters", "get_learning_rates", "get_optimizer_group"),
    *("is_local_process_zero", "is_world_process_zero"),
}
_UNCALLED_METHODS = {
    name
    for name, _ in inspect.getmembers(transformers.Trainer, inspect.isfunction)
    if not name.startswith("__") and name not in _CALLED_METHODS
}
# The parent's attributes that our loop never reads.
_UNREAD_ATTRIBUTES = (
    *("data_collator", "compute_metrics", "compute_loss_func", "preprocess_logits_for_metrics"),
    *("model_init", "label_smoother", "neftune_noise_alpha"),
)
_METRICS = "set `metrics`, which also takes a function of your own"
_ALTERNATIVES = {
    "data_collator": "leave it out, since flat batches need no padding",
    "compute_metrics": _METRICS,
    "preprocess_logits_for_metrics": _METRICS,
    "prediction_step": _METRICS,
    "compute_loss_func": "set it as the model's loss_function, or override compute_loss",
    "neftune_noise_alpha": "set neftune in ModelArgument",
    "peft_config": "set lora in ModelArgument, or call peft.get_peft_model first",
    "quantization_config": "set weight_quantize_algo in ModelArgument",
    "formatting_func": "give load_splits a format string in `columns`",
}


def refuse_hooks(names: Iterable[str]) -> None:
    """Raises one error that names each of these hooks, if there are any."""
    faults = []
    for name in sorted(set(names)):
        alternative = f"{_ALTERNATIVES[name]}; or " if name in _ALTERNATIVES else ""
        faults.append(f"Sculler's loop would ignore {name}. To fix it, {alternative}{_USE_PARENT}.")
    if faults:
        raise InputError(*faults)


def overridden_hooks(trainer: transformers.Trainer) -> Iterator[str]:
    """What the user's subclasses define, although our loop would never use it."""
    for cls in type(trainer).__mro__:
        if cls is not transformers.Trainer and not cls.__module__.startswith("llm."):
            yield from vars(cls).keys() & {*_UNCALLED_METHODS, *_UNREAD_ATTRIBUTES}


def built_state(trainer: transformers.Trainer) -> dict[str, Any]:
    """What must not be replaced once the trainer is built. `check_not_replaced` takes it."""
    names = (*_UNREAD_ATTRIBUTES, "model", "train_dataset", "args")
    state = {name: getattr(trainer, name) for name in names}
    return state | {"model.loss_function": vars(unwrap_peft(trainer.model)).get("_loss_function")}


def check_not_replaced(trainer: transformers.Trainer, built: Mapping[str, Any]) -> None:
    replaced = [name for name, value in built_state(trainer).items() if value is not built[name]]
    refuse_hooks({*replaced} & {*_UNREAD_ATTRIBUTES} | vars(trainer).keys() & _UNCALLED_METHODS)
    if replaced:
        raise InputError(f"trainer.{replaced[0]} was replaced. Set it before building the trainer.")


def _refuse_as_dict(*_: Any, **__: Any) -> NoReturn:
    raise InputError(
        "Your compute_loss or training_step uses `inputs` as a dict, but here it is a flat batch, "
        f"to hand on to super(). To call the model yourself, {_USE_PARENT}."
    )


class _OverrideInputs(Batch):
    keys = items = values = get = pop = _refuse_as_dict
    __getitem__ = __setitem__ = __contains__ = _refuse_as_dict


def for_override(batch: Batch) -> Batch:
    """The batch for a user's override. Code that expects the parent's dict gets a clear error."""
    guarded = copy.copy(batch)
    guarded.distinct_targets = None  # the override may change the targets
    guarded.__class__ = _OverrideInputs
    return guarded


class NoOutputs:
    """Stands for the model's outputs in the result of `compute_loss`, since there are no logits."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self.__getitem__(name)

    def __getitem__(self, key: object) -> NoReturn:
        raise InputError(
            f"Your compute_loss reads {key!r} from the model's outputs, but Sculler's loop never "
            f"holds all logits at once. To get them, {_USE_PARENT}."
        )
