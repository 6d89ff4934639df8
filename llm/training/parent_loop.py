"""Runs a script that was written for transformers' or TRL's trainer on that trainer's own code.

Given their arguments, `SFTTrainer` overrides nothing, so such a script gives the same numbers.
"""

import inspect
import logging
from collections.abc import Mapping
from typing import Any, NoReturn

import transformers

from llm.data import Examples
from llm.data.stream import Stream
from llm.errors import InputError
from llm.modeling.loading.builder import origin_of
from llm.training.given_data import tokenizer_for

logger = logging.getLogger(__name__)

_OUR_ARGUMENTS = "llm.arguments.TrainingArguments"
_TRL_KEYWORDS = ("peft_config", "formatting_func", "quantization_config")
_TEXT_COLUMNS = {"messages", "conversations", "prompt", "text"}
# Keys of ModelArgument that only Sculler's loop applies or saves.
_OWN_LOOP_KEYS = (
    *("neftune", "shift_attn", "adalora", "pissa", "lora_plus_scale", "rope_scaling"),
    *("olora", "lora_ga", "lisa_activated_layers", "use_badam"),
    *("weight_quantize_algo", "push_to_hub", "save_to_aistudio"),
)


def run_as_parent(trainer: transformers.Trainer, own_class: type, keywords: dict[str, Any]) -> None:
    """Initializes `trainer` as the parent trainer that its constructor's `keywords` are meant for.

    `own_class` is SFTTrainer. A user's subclass of it keeps its overrides, and its `super()` calls
    reach the parent.
    """
    _check(keywords)
    parent = _trl_trainer() if _is_for_trl(keywords) else transformers.Trainer
    # A class between the user's and ours gives every method that we override back to the parent.
    methods = {
        name: getattr(parent, name, _unavailable(name))
        for name, value in vars(own_class).items()
        if inspect.isfunction(value) and name != "__init__"
    }
    user_class = type(trainer)
    bridge = type(own_class.__name__, (own_class, parent), methods)
    is_subclass = user_class is not own_class
    trainer.__class__ = (
        type(user_class.__name__, (user_class, bridge), {}) if is_subclass else bridge
    )

    splits = [keywords.get("train_dataset"), keywords.get("eval_dataset")]
    if ours := [split for split in splits if isinstance(split, Examples)]:
        keywords["processing_class"] = tokenizer_for(keywords.get("processing_class"), ours)
        if keywords["processing_class"] is not None:  # the parent's default pads no labels
            padding = transformers.DataCollatorForSeq2Seq(keywords["processing_class"])
            keywords.setdefault("data_collator", padding)
    parent.__init__(trainer, **keywords)
    if trainer.is_world_process_zero():
        logger.warning(
            f"This runs on {parent.__module__.partition('.')[0]}'s own loop. With "
            f"{_OUR_ARGUMENTS}, it would skip padding and repeated prompts, use less memory for "
            "logits, and resume by itself."
        )


def _check(keywords: Mapping[str, Any]) -> None:
    args = keywords.get("args")
    if args is not None and not isinstance(args, transformers.TrainingArguments):
        raise InputError(
            f"args is a {type(args).__name__}. Give an {_OUR_ARGUMENTS}, a "
            "transformers.TrainingArguments or a trl.SFTConfig."
        )
    needs_ours = ["gen_args"] if "gen_args" in keywords else []
    if isinstance(keywords.get("train_dataset"), Stream):
        needs_ours.append("lazy")
    if model_args := origin_of(keywords["model"]).args if _is_module(keywords) else None:
        needs_ours += filter(model_args.is_non_default, _OWN_LOOP_KEYS)
    if needs_ours:
        raise InputError(
            f"transformers' loop would ignore {', '.join(needs_ours)}. Pass {_OUR_ARGUMENTS}."
        )


def _is_module(keywords: Mapping[str, Any]) -> bool:
    return hasattr(keywords.get("model"), "config")


def _is_for_trl(keywords: Mapping[str, Any]) -> bool:
    """Whether the call has something that TRL's SFTTrainer takes, and transformers' does not."""
    args, data = keywords.get("args"), keywords.get("train_dataset")
    if isinstance(keywords.get("model"), str) or keywords.keys() & _TRL_KEYWORDS:
        return True
    if any(cls.__module__.startswith("trl.") for cls in type(args).__mro__):
        return True
    # A script for transformers may tokenize in its collator, or in the data set's transform.
    keeps_text = args is not None and not args.remove_unused_columns
    if not hasattr(data, "column_names") or (keeps_text and "data_collator" in keywords):
        return False
    columns = set(next(iter(data), ()))  # type: ignore[arg-type]
    return "input_ids" not in columns and bool(columns & _TEXT_COLUMNS)


def _trl_trainer() -> Any:
    try:
        from trl import SFTTrainer
    except ImportError:
        raise InputError(
            "A model's name, peft_config, formatting_func or rows of text need TRL, given these "
            f"arguments. Run `pip install trl`, or pass {_OUR_ARGUMENTS}, which needs no TRL."
        ) from None
    return SFTTrainer


def _unavailable(name: str) -> Any:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise InputError(f"{name} belongs to Sculler's own loop. Pass {_OUR_ARGUMENTS}.")

    return refuse
