"""Recognizes LLaMA-Factory's configs, and gives the defaults in which it differs from us."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from llm.arguments.compat import preference
from llm.arguments.compat.rules import Config, Keys, Tool, reads_as
from llm.arguments.methods import BLOCKWISE
from llm.arguments.model import ModelArgument

_SIGNS = {
    *("template", "cutoff_len", "adapter_name_or_path", "export_dir", "flash_attn"),
    *("pissa_init", "loraplus_lr_ratio", "quantization_bit", "disable_gradient_checkpointing"),
    *("neat_packing", "mix_strategy", "compute_accuracy", "use_unsloth", "enable_liger_kernel"),
}
_OUR_METHODS = ("prefix_tuning", "prefix_path", "llamapro_num_new_blocks")
_NEW_ROWS = ("resize_vocab", "new_special_tokens", "new_tokens")


def _recognizes(config: Collection[str], flags: Collection[str], command: str | None) -> bool:
    if "finetuning_type" in config or "finetuning_type" in flags:
        return True
    is_ours = "dataset_name_or_path" in config and "stage" not in config
    return not (_SIGNS.isdisjoint(config) or is_ours)


def _remove_inactive_keys(config: dict[str, Any], flags: dict[str, Any]) -> Mapping[str, str]:
    """Removes the keys that do nothing in LLaMA-Factory, but would do something here."""
    both = {**config, **flags}
    reasons: dict[str, str | None] = {}
    if "cutoff_len" in config:
        reasons["max_length"] = "beside cutoff_len it is for generation"
    if both.get("finetuning_type") != "freeze" and not reads_as(both.get("use_llama_pro"), True):
        freezing = ("freeze_trainable_layers", "freeze_trainable_modules")
        reasons |= dict.fromkeys(freezing, "finetuning_type is not freeze")
    if config.get("disable_gradient_checkpointing") is not None:  # there, either one turns it on
        if reads_as(config.get("gradient_checkpointing"), True):
            reasons["disable_gradient_checkpointing"] = "gradient_checkpointing is on"
        else:
            reasons["gradient_checkpointing"] = None
    if reads_as(config.get("neftune_noise_alpha"), 0.0):
        reasons["neftune_noise_alpha"] = None
    removed = [key for key in reasons if config.pop(key, None) is not None]
    return {key: reason for key in removed if (reason := reasons[key]) and key not in flags}


def _defaults(config: Config) -> Iterator[tuple[str, Any]]:
    """Each default is given only where it takes effect."""
    ours = config.ours
    if config.command == "merge":
        yield from {"max_shard_size": 5.0, "device": "cpu"}.items()
        return
    yield from _of_a_run(ours)
    yield from preference.llamafactory_defaults(config)
    if ours.get("weight_quantize_algo") in BLOCKWISE:
        yield "weight_double_quant", True
    if str(config.typed.get("stage")).lower() == "pt":
        yield "zero_padding", True
    if ours.get("do_train") and not any(map(ours.get, ("lora_path", *_OUR_METHODS))):
        yield from _of_a_method(config.typed, ours)


def implied_defaults(config: Config) -> Iterator[tuple[str, Any]]:
    """The defaults that come with one of LLaMA-Factory's keys, in anyone's config."""
    typed, ours = config.typed, config.ours
    if "export_quantization_bit" in typed:  # it counts examples
        yield from {"per_device_train_batch_size": 1, "gptq_step": 128, "max_length": 1024}.items()
        yield "long_rows", "truncate"
    if "quantization_bit" in typed and ours.get("weight_quantize_algo") in BLOCKWISE:
        yield "weight_double_quant", True
    starts_adapter = ours.get("do_train") and ours.get("lora", True) and not ours.get("lora_path")
    if "pissa_init" in typed and ours.get("pissa") and starts_adapter:
        yield from _of_pissa(ours)


def _of_a_run(ours: Keys) -> Iterator[tuple[str, Any]]:
    if "src_length" in ours:
        yield "long_rows", "truncate"
    elif "max_length" in ours:  # cutoff_len means that rows are cut
        yield "long_rows", "balance"
    if not ours.get("do_train"):
        return
    yield "recompute", True
    if ours.get("max_steps", -1) < 0:
        yield "num_train_epochs", 3.0
    if ours.get("do_eval"):
        yield "evaluation_strategy", "no"
    if "neftune_noise_alpha" in ours:
        yield "neftune", True
    if ours.get("use_galore"):
        yield from {"galore_rank": 16, "galore_scale": 2.0}.items()


def _of_a_method(typed: Keys, ours: Keys) -> Iterator[tuple[str, Any]]:
    adapts = ours.get(
        "lora", not (ours.get("use_galore") or ours.get("use_badam") or typed.get("use_apollo"))
    )
    has_layers = ours.get("use_llama_pro") if adapts else typed.get("finetuning_type") == "freeze"
    if has_layers:
        yield "freeze_trainable_layers", 2
    if not adapts:
        return
    yield "lora", True
    if any(map(ours.get, _NEW_ROWS)):
        yield "additional_target", ["embed_tokens", "lm_head"]
    if ours.get("pissa"):
        yield from _of_pissa(ours)
    if ours.get("rslora"):
        yield "lora_alpha", 2.0 * ours.get("lora_rank", ModelArgument.lora_rank)


def _of_pissa(ours: Keys) -> Iterator[tuple[str, Any]]:
    yield "pissa_iter", 16
    yield "lora_alpha", 2.0 * ours.get("lora_rank", ModelArgument.lora_rank)


TOOL = Tool(
    "LLaMA-Factory",
    _recognizes,
    defaults=_defaults,
    prepare=_remove_inactive_keys,
    differences={
        "base_template": "The tokenizer's own chat template is used, if it has one.",
        "do_train": "The loss ends at each reply's end token, so it reads a little higher.",
        "zero_padding": "Examples in a pack never attend to each other.",
        "val_size": "The held-out rows are chosen by their text, not by the seed.",
        "eval_with_do_generation": "ROUGE and BLEU count characters, not words.",
        "recompute": "One device is used, unless you set nproc_per_node.",
    },
)
