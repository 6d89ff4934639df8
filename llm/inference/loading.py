"""Loads whatever was saved, to run it: a model, a checkpoint, or an adapter with its base."""

import json
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from llm.arguments import DataArgument, InferenceArgument, ModelArgument
from llm.arguments.inference import TEMPLATE_FIELDS
from llm.arguments.paths import absolute_or_hub_name, looks_local, resolve_path
from llm.data.chat.base_templates import choose_template, with_saved_prompt_settings
from llm.data.schemas.transforms import THINKING_SWITCH
from llm.errors import InputError
from llm.inference.device_map import should_spread, spread_model
from llm.inference.engine import Engine
from llm.inference.named_adapters import add_adapters
from llm.modeling.devices import choose_device
from llm.modeling.fingerprint import fingerprint
from llm.modeling.loading import pretrained
from llm.modeling.loading.builder import build_skeleton, load_tokenizer, make_model
from llm.modeling.loading.quantized import scheme_of
from llm.modeling.precision import Precision, dtype_name, has_native_bf16
from llm.modeling.tuners.qlora import count_parameters
from llm.outputs.inputs import locate_base
from llm.stored import digest

logger = logging.getLogger(__name__)


@dataclass
class LoadInfo:
    """How a model was loaded. It is kept on the model, as `sculler_loaded`."""

    description: dict[str, Any]
    fallbacks: list[str]


def load_pretrained(args: InferenceArgument) -> tuple[Any, Any]:
    """The model, frozen and on its devices, and its tokenizer."""
    loader = InferenceLoader(args)
    return loader.load(), loader.tokenizer


def model_identity(engine: Engine) -> dict[str, str]:
    """Identifies a loaded model, so that a journal is resumed only by the same one."""
    runner = engine.runner
    config = json.loads(runner.core.config.to_json_string()) | {"transformers_version": None}
    return {
        "weights": runner.model.sculler_loaded.description["fingerprint"],
        "dtype": dtype_name(runner.precision.compute),
        "config": digest(str(config)),
    }


class InferenceLoader:
    """Reads the config and tokenizer at once, and the weights in `load`, so errors show early."""

    def __init__(self, args: InferenceArgument) -> None:
        self.args, self.device = args, choose_device(args.device)
        self.sources = _resolve_adapter_base(args)
        self.config = pretrained.load_config(self.sources)
        self.tokenizer = load_tokenizer(self.sources)
        prompting = DataArgument(**{name: getattr(args, name) for name in TEMPLATE_FIELDS})
        choose_template(with_saved_prompt_settings(prompting, self.tokenizer), self.tokenizer)

    def unused(self, uses_chat_template: bool = True) -> Iterator[tuple[str, str]]:
        args = self.args
        for name, reason in args.unused():  # model_name_or_path may turn out to be an adapter
            if name != "allow_other_base" or not self.sources.adapter_field:
                yield name, reason
        if args.dequantize and not scheme_of(self.config):
            yield "dequantize", "the model is not quantized"
        if args.device_map and self.device.type == "cpu":
            yield "device_map", "there is no accelerator"
        if not uses_chat_template:
            names = filter(args.is_non_default, TEMPLATE_FIELDS)
            yield from ((name, "apply_chat_template is off") for name in names)
        elif args.is_non_default("enable_thinking") and THINKING_SWITCH not in str(
            self.tokenizer.chat_template
        ):
            yield "enable_thinking", "the chat template has no such switch"

    def load(self, adapters: Mapping[str, str] | None = None, scores: bool = False) -> Any:
        """`adapters` maps names to further LoRA adapters. With `scores`, it is a reward model."""
        args, sources, fallbacks = self.args, self.sources, list[str]()
        dtype = self._dtype(fallbacks)
        precision = Precision(dtype, dtype, dtype, replaces_bf16=bool(fallbacks))
        is_spread = should_spread(args, self.device, lambda: build_skeleton(sources, precision))
        model = make_model(
            sources,
            precision,
            torch.device("cpu") if is_spread else self.device,
            False,
            for_inference=True,
            scores=scores,
        )
        if adapters:
            model, warnings = add_adapters(model, adapters, args, pretrained.model_name(sources))
            precision.cast(model.requires_grad_(False))
            fallbacks += warnings
        model.requires_grad_(False).eval()
        adapter, origin = sources.adapter_field, model.sculler_origin
        description = {
            "name": absolute_or_hub_name(pretrained.model_name(sources)),
            "adapter": adapter and absolute_or_hub_name(getattr(sources, adapter)),
            "type": model.config.model_type,
            "parameters": count_parameters(model),
            "packing": origin.changes.packing and vars(origin.changes.packing),
            "quantization": origin.scheme and origin.scheme.summary(),
            "fingerprint": fingerprint(model.parameters()),
        }
        if origin.wider_precision:
            fallbacks[0] = origin.wider_precision.fallback
        fallbacks += origin.fallbacks()
        if is_spread:
            fallbacks += spread_model(model, args, self.device)
        for fallback in fallbacks:
            logger.warning(fallback)
        model.sculler_loaded = LoadInfo(description, fallbacks)
        return model

    def _dtype(self, fallbacks: list[str]) -> torch.dtype:
        if self.args.dtype != "auto":
            return getattr(torch, self.args.dtype)
        dtype = torch.float32 if self.device.type == "cpu" else self.config.dtype or torch.float32
        if dtype == torch.bfloat16 and not has_native_bf16(self.device):
            fallbacks.append(
                f"This device has no {dtype_name(dtype)}, so the model runs in float16."
            )
            return torch.float16
        return dtype


def _resolve_adapter_base(args: InferenceArgument) -> ModelArgument:
    """If the arguments name only an adapter, adds the base model that its config names."""
    sources = args.to_model_args()
    named = sources.adapter_field or "model_name_or_path"
    name = getattr(sources, named) or pretrained.model_name(sources)
    if sources.adapter_field and sources.model_name_or_path:
        return sources
    file = pretrained.file_of(named, sources, "adapter_config.json")
    if not (file or sources.adapter_field):
        return sources
    with pretrained.explaining_load_errors(named, name):
        config = json.loads(file.read_bytes()) if file else {}
    adapter = "prefix_path" if config.get("peft_type") == "PREFIX_TUNING" else "lora_path"
    base = locate_base(name, config.get("base_model_name_or_path") or "")
    if not base or (looks_local(base) and not resolve_path(base).is_dir()):
        state = f"names the base {base}, which is not here" if base else "names no base model"
        raise InputError(
            f"{name} {state}. Pass the adapter as {adapter}, and its base as model_name_or_path."
        )
    logger.info(f"{name} is an adapter of {base}.")
    return args.to_model_args(**{named: None} | {adapter: name, "model_name_or_path": base})
