"""Loads further LoRA adapters onto one base model, for requests to choose by name."""

from collections.abc import Mapping
from typing import Any

from peft import PeftModel

from llm.arguments import InferenceArgument
from llm.errors import InputError
from llm.inference.adapters import changes_base_weights
from llm.inference.requests import BASE_MODEL
from llm.modeling.loading.saved_adapter import SavedAdapter, base_name
from llm.modeling.reward_model import not_a_language_model
from llm.modeling.structure import unwrap_peft


def add_adapters(
    model: Any, paths: Mapping[str, str], args: InferenceArgument, base: str
) -> tuple[Any, list[str]]:
    """Returns the model with these adapters turned off, and warnings. `base` names its weights.

    An adapter that the model already has stays active, under the name "default".
    """
    origin, has_own = model.sculler_origin, isinstance(model, PeftModel)
    if has_own:
        _check_shares_base(model, "The model's own adapter", model.active_peft_config)
    names, warnings = {"default": "default"} if has_own else {}, []
    for name, path in paths.items():
        if name in (*names, BASE_MODEL):
            raise InputError(f"An adapter cannot be named {name!r}. Choose another name.")
        saved = SavedAdapter("lora_path", args.to_model_args(lora_path=path, prefix_path=None))
        saved.subject = f"the adapter {name} ({path})"
        if saved.is_reward_model:
            raise not_a_language_model(saved.subject)
        subject, core = f"The adapter {name}", unwrap_peft(model)
        _check_shares_base(model, subject, saved.config)
        saved.adopt_names(core)
        if saved.changes.config != origin.changes.config:
            raise _needs_own_base(subject, "was tuned with other RoPE scaling")
        if saved.rows(core) > core.config.get_text_config().vocab_size:
            raise _needs_own_base(subject, "adds tokens to the vocabulary")
        if saved.changes.packing not in (None, origin.changes.packing):
            warnings.append(f"{subject} was trained on a base that was quantized differently.")

        weights = saved.base_check(base)
        if origin.scheme or origin.changes.packing:
            weights.compare_as_quantized(core, core.name_or_path if origin.scheme else None)
        weights.observe_all((base_name(key), weight) for key, weight in core.named_parameters())
        warnings += weights.warnings or saved.other_base_warnings(base, weights)

        # PEFT makes a name part of its modules' names, and finds it there by substring.
        names[name] = f"adapter{len(names)}of{len(paths)}" if names else "default"
        model = saved.attach(model, trainable=False, name=names[name])
        _check_shares_base(model, subject, saved.config)
    if not has_own:
        model.base_model.disable_adapter_layers()
    model.sculler_adapter_names, model.sculler_origin = names, origin
    return model, warnings


def _check_shares_base(model: Any, subject: str, config: Any) -> None:
    if config.peft_type != "LORA" or getattr(config, "alora_invocation_tokens", None):
        raise _needs_own_base(subject, "is not LoRA or DoRA")
    if changes_base_weights(config) or getattr(model, "saves_embeddings", False):
        raise _needs_own_base(subject, "changes its base model's own weights")


def _needs_own_base(subject: str, reason: str) -> InputError:
    return InputError(
        f"{subject} {reason}, so it cannot share a base with other adapters. Load it alone, as "
        "model_name_or_path."
    )
