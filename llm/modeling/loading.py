"""Loads a model's config, tokenizer and weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    set_seed,
)

from llm.arguments import ModelArgument, TrainingArguments
from llm.arguments.paths import locate
from llm.data import Examples
from llm.data.stream import Stream
from llm.errors import Faults, InputError, ScullerError, first_line
from llm.modeling.adapters import add_lora, add_skeleton
from llm.modeling.devices import choose_device
from llm.modeling.families import Family, family_of
from llm.modeling.hubs import fetch
from llm.modeling.precision import Precision, choose_precision


@dataclass(frozen=True)
class Origin:
    """Where a model came from. `load_model` leaves it on the model, for the run's record."""

    args: ModelArgument | None
    dtype: torch.dtype


def origin_of(model: Any) -> Origin:
    return getattr(model, "sculler_origin", None) or Origin(None, model.dtype)


def load_config(args: ModelArgument) -> Any:
    name = _model_name(args)
    if (locate(name) / "adapter_config.json").is_file():
        raise InputError(
            f"model_name_or_path = {name!r} is an adapter. Pass it as lora_path, with its base "
            "model as model_name_or_path."
        )
    with _loading("model_name_or_path", name):
        config = AutoConfig.from_pretrained(
            fetch(name, args, weights=False), trust_remote_code=args.trust_remote_code
        )
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not hasattr(config, "auto_map"):
        raise InputError(f"{name} is a {config.model_type} model. Choose a causal language model.")
    if getattr(config, "quantization_config", None):
        raise InputError(f"{name} is quantized, which this version cannot train. Use a float one.")
    for field, keys in (family_of(config) or Family()).dropouts.items():
        if args.is_set(field):
            config.update(dict.fromkeys(keys, getattr(args, field)))
    return config


def load_tokenizer(args: ModelArgument) -> Any:
    """Loads `tokenizer_name_or_path`, else the one saved with `lora_path`, else the model's."""
    field, name = "model_name_or_path", _model_name(args)
    if args.tokenizer_name_or_path:
        field, name = "tokenizer_name_or_path", args.tokenizer_name_or_path
    elif args.lora_path and (locate(args.lora_path) / "tokenizer_config.json").is_file():
        field, name = "lora_path", args.lora_path
    with _loading(field, name):
        tokenizer = AutoTokenizer.from_pretrained(
            fetch(name, args, weights=False), trust_remote_code=args.trust_remote_code
        )
    # From a folder without tokenizer files, transformers builds one with no vocabulary.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise InputError(f"{name} holds no tokenizer. Set tokenizer_name_or_path.")
    return tokenizer


def load_model(args: ModelArgument, training: TrainingArguments) -> Any:
    """Loads the model onto its device, in its precision, with a LoRA adapter if one is asked."""
    config = load_config(args)
    origin = Origin(args, config.dtype or torch.float32)
    device = choose_device(training.device)
    precision = choose_precision(training, device)
    options = {
        "dtype": precision.frozen if args.lora else precision.trainable,
        "trust_remote_code": args.trust_remote_code,
    }
    set_seed(training.seed)
    if training.autotuner_benchmark:
        with device:
            model = AutoModelForCausalLM.from_config(config, **options)
    else:
        model = _load_weights(args, config, device, options)
    if args.lora:
        model = add_lora(model, args)
    precision.cast(model)
    model.sculler_origin = origin
    return model


def build_skeleton(args: ModelArgument, precision: Precision) -> Any:
    """The model that `load_model` would give, with shapes and dtypes but no weights."""
    config = load_config(args)
    dtype = precision.frozen if args.lora else precision.trainable
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            config, dtype=dtype, trust_remote_code=args.trust_remote_code
        )
        if args.lora_path:
            model = add_skeleton(model, args.lora_path)
        elif args.lora:
            model = add_lora(model, args)
    precision.cast(model)
    return model


def check_lora(args: ModelArgument) -> None:
    """Refuses an adapter or targets that cannot be used. It loads no weights."""
    if args.lora_path or (args.lora and args.lora_target):
        build_skeleton(args, Precision())


def check_fit(config: Any, splits: Mapping[str, Examples | Stream]) -> None:
    """Refuses examples that this model cannot read."""
    text, faults = config.get_text_config(), Faults()
    positions = getattr(text, "max_position_embeddings", None)
    for split, data in splits.items():
        examples = data.head if isinstance(data, Stream) else data
        if examples.largest_token >= text.vocab_size:
            faults.append(
                f"The {split} split has token {examples.largest_token}, and the model only "
                f"{text.vocab_size} tokens. Use the model's own tokenizer."
            )
        longest = int(examples.lengths.max(initial=0))
        if positions and longest > positions:
            message = (
                f"The {split} split has examples longer than the model's {positions} "
                f"positions. Set max_length to {positions}, and src_length below it."
            )
            if (family_of(config) or Family()).learned_positions:
                faults.append(message)
            elif message not in examples.fallbacks:
                examples.fallbacks.append(message)
    faults.raise_any()


def _load_weights(
    args: ModelArgument, config: Any, device: torch.device, options: dict[str, Any]
) -> Any:
    name = _model_name(args)
    with _loading("model_name_or_path", name):
        model, report = AutoModelForCausalLM.from_pretrained(
            fetch(name, args),
            config=config,
            device_map=None if device.type == "cpu" else {"": device},
            weights_only=True,
            output_loading_info=True,
            **options,
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"{name} lacks {len(missing)} of the model's weights, such as {missing[0]}, which "
            "would start at random. Use a complete causal language model."
        )
    return model


def _model_name(args: ModelArgument) -> str:
    if not args.model_name_or_path:
        raise InputError("model_name_or_path is required.")
    return args.model_name_or_path


@contextmanager
def _loading(field: str, name: str) -> Iterator[None]:
    try:
        yield
    except (torch.OutOfMemoryError, ScullerError):
        raise
    except Exception as error:  # the hub, safetensors, pickle and tokenizers share no base class
        if "trust_remote_code" in str(error):
            cause = "it comes with its own Python code. If you trust that, set trust_remote_code"
        elif locate(name).is_dir():
            cause = f"{first_line(error)}. Check that the folder holds a whole Hugging Face model"
        else:
            cause = (
                f"it is no folder here, and the hub says: {first_line(error)}. Check the name and "
                "the network; a gated model needs `hf auth login`"
            )
        raise InputError(f"Cannot load {field} = {name!r}: {cause}.") from None
