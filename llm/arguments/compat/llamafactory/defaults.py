"""Tells a config that is LLaMA-Factory's, and gives the defaults in which it differs from us."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from llm.arguments.compat.llamafactory.keys import is_export
from llm.arguments.compat.rules import reads_as
from llm.arguments.methods import BLOCKWISE
from llm.arguments.model import ModelArgument

Keys = Mapping[str, Any]

_SURE_SIGNS = {"stage", "finetuning_type"}
_SIGNS = {
    *("template", "cutoff_len", "adapter_name_or_path", "export_dir", "flash_attn"),
    *("pissa_init", "loraplus_lr_ratio", "quantization_bit", "disable_gradient_checkpointing"),
    *("neat_packing", "mix_strategy", "compute_accuracy", "use_unsloth", "enable_liger_kernel"),
}
_OUR_METHODS = ("prefix_tuning", "prefix_path", "llamapro_num_new_blocks")
_NEW_ROWS = ("resize_vocab", "new_special_tokens", "new_tokens")


def is_its_config(config: Collection[str], flags: Collection[str]) -> bool:
    """One borrowed key, in a config of ours or over it, must not change what the rest means."""
    if not _SURE_SIGNS.isdisjoint([*config, *flags]):
        return True
    return not _SIGNS.isdisjoint(config) and "dataset_name_or_path" not in config


def false_friends(config: Keys, flags: Keys) -> Iterator[tuple[str, str | None]]:
    """The keys of its config that do nothing there, and would here; with a reason, unless off."""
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
    return ((key, reason) for key, reason in reasons.items() if config.get(key) is not None)


def defaults(
    said: Keys, ours: Keys, fields: Collection[str], is_its: bool
) -> Iterator[tuple[str, Any]]:
    """Its defaults, each only where it takes effect. Those of a key of its own go with the key.

    `said` has the keys as they were typed, and `ours` what they became.
    """
    if is_export(fields):
        yield from {"max_shard_size": 5.0, "device": "cpu"}.items() if is_its else ()
    elif is_its:
        yield from _of_a_run(ours)
    if "export_quantization_bit" in said:  # it counts examples
        yield from {"per_device_train_batch_size": 1, "gptq_step": 128, "max_length": 1024}.items()
        yield "long_rows", "truncate"
    if (is_its or "quantization_bit" in said) and ours.get("weight_quantize_algo") in BLOCKWISE:
        yield "weight_double_quant", True
    if ours.get("do_train") and not any(map(ours.get, ("lora_path", *_OUR_METHODS))):
        yield from _of_a_method(said, ours, is_its)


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


def _of_a_method(said: Keys, ours: Keys, is_its: bool) -> Iterator[tuple[str, Any]]:
    adapts = ours.get("lora", not ours.get("use_galore"))
    has_layers = ours.get("use_llama_pro") if adapts else said.get("finetuning_type") == "freeze"
    if is_its and has_layers:
        yield "freeze_trainable_layers", 2
    if not adapts:
        return
    if is_its:
        yield "lora", True
    if is_its and any(map(ours.get, _NEW_ROWS)):
        yield "additional_target", ["embed_tokens", "lm_head"]
    pissa = ours.get("pissa") and (is_its or "pissa_init" in said)
    if pissa:
        yield "pissa_iter", 16
    if pissa or (is_its and ours.get("rslora")):
        yield "lora_alpha", 2.0 * ours.get("lora_rank", ModelArgument.lora_rank)
