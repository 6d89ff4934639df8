"""Loads what a model's folder or hub repository holds: its config, tokenizer and weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from tqdm import tqdm
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    GenerationConfig,
    PreTrainedConfig,
)
from transformers.utils.logging import is_progress_bar_enabled

from llm.arguments import ModelArgument
from llm.arguments.methods import BLOCKWISE
from llm.arguments.paths import is_local_model, resolve_path
from llm.data.tokenizer_files import from_tiktoken, open_tokenizer
from llm.errors import InputError, ScullerError, first_line
from llm.families import ModelSpec, spec_of
from llm.families.unavailable import why_unavailable
from llm.hub.snapshots import find_file
from llm.modeling.devices import is_out_of_memory
from llm.modeling.hub import hub_kernels
from llm.modeling.hub.download import fetch, huggingface_snapshot
from llm.modeling.loading.base_weights import BaseWeights
from llm.modeling.loading.foreign_quantized import BitsAndBytesReader, Mxfp4Reader
from llm.modeling.loading.quantized import MXFP4, QuantizedReader, scheme_of
from llm.modeling.loading.weight_reader import WeightReader, check_complete
from llm.modeling.multimodal import auto_class, is_wrapper
from llm.modeling.tuners.qlora import BaseQuantization, quantizable_layers
from quantization.errors import QuantizationError
from quantization.formats.scheme import Scheme


def load_config(args: ModelArgument) -> Any:
    name = model_name(args)
    with explaining_load_errors("model_name_or_path", name):
        if not (args.trust_remote_code or is_local_model(name)):
            _refuse_lacking(name, hub_name=name)
        source = fetch(name, args, weights=False)
        if Path(source, "adapter_config.json").is_file():
            raise InputError(
                f"model_name_or_path = {name!r} is an adapter. Pass it as lora_path or "
                "prefix_path, with its base model as model_name_or_path."
            )
        if not args.trust_remote_code:
            written, _ = PreTrainedConfig.get_config_dict(source)
            _refuse_lacking(name, model_type=written.get("model_type", ""))
        config = AutoConfig.from_pretrained(source, trust_remote_code=args.trust_remote_code)
    if huggingface_snapshot(name, args):
        config.name_or_path = name
    is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or hasattr(config, "auto_map")
    # A byte-level model such as BLT is several transformers, with no one width.
    has_decoder = hasattr(config.get_text_config(), "hidden_size") or hasattr(config, "auto_map")
    if not (has_decoder and (is_causal or is_wrapper(config))):
        raise InputError(f"{name} is a {config.model_type} model. Choose a causal language model.")
    config.dtype = config.dtype or config.get_text_config().dtype  # some wrappers name none
    try:
        scheme_of(config)
    except QuantizationError as error:
        raise InputError(f"{name} is quantized, and {error}. Use the float model.") from None
    for field, keys in (spec_of(config) or ModelSpec()).dropouts.items():
        if args.is_set(field):
            config.update(dict.fromkeys(keys, getattr(args, field)))
    weight = args.router_aux_loss_coef
    if weight is not None and hasattr(text := config.get_text_config(), "router_aux_loss_coef"):
        text.update({"router_aux_loss_coef": weight, "output_router_logits": weight > 0})
    hub_kernels.use_built_in_kernels(config)
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        config._attn_implementation = "eager"  # some versions' SDPA silently ignores the cap
    return config


def read_tokenizer(field: str, args: ModelArgument) -> Any:
    name = getattr(args, field) or model_name(args)
    if name.endswith(".tiktoken"):
        return from_tiktoken(resolve_path(name))
    with explaining_load_errors(field, name):
        tokenizer = open_tokenizer(fetch(name, args, weights=False), args.trust_remote_code)
    # From a folder without tokenizer files, transformers builds one with no vocabulary.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise InputError(f"{name} holds no tokenizer. Set tokenizer_name_or_path.")
    return tokenizer


def read_generation_config(field: str, args: ModelArgument) -> Any:
    """The generation config of the model or adapter that this field names, or None."""
    with explaining_load_errors(field, getattr(args, field)):
        file = file_of(field, args, "generation_config.json")
        return file and GenerationConfig.from_pretrained(file.parent)


def file_of(field: str, args: ModelArgument, file: str) -> Path | None:
    with explaining_load_errors(field, name := getattr(args, field)):
        return find_file(fetch(name, args, weights=False), file)


def build_random(
    args: ModelArgument,
    config: Any,
    dtype: torch.dtype,
    device: torch.device,
    packing: BaseQuantization | None,
) -> Any:
    with device:
        model = _build(args, config, dtype)
    if packing:
        for name, layer in quantizable_layers(model, packing).items():
            model.set_submodule(name, packing.pack(layer, dtype))
    return model


def load_float(args: ModelArgument, config: Any, dtype: torch.dtype, device: torch.device) -> Any:
    name = model_name(args)
    with explaining_load_errors("model_name_or_path", name):
        find_file(source := fetch(name, args), "generation_config.json")  # it has the stop tokens
        model, report = auto_class(config).from_pretrained(
            source,
            config=config,
            dtype=dtype,
            device_map=None if device.type == "cpu" else {"": device},
            weights_only=True,
            output_loading_info=True,
            **({} if hub_kernels.are_allowed() else {"use_kernels": False}),
            trust_remote_code=args.trust_remote_code,
        )
    check_complete(name, sorted(report["missing_keys"]))
    return model


def load_and_quantize(
    args: ModelArgument,
    config: Any,
    dtype: torch.dtype,
    device: torch.device,
    packing: BaseQuantization,
    base: BaseWeights,
) -> Any:
    """QLoRA: quantizes each layer as it is read, from the file's values before any cast."""
    model = build_empty(args, config, dtype)
    layers, name = quantizable_layers(model, packing), model_name(args)
    for layer in layers.values():
        layer.weight.data = layer.weight.data.float()
    with explaining_load_errors("model_name_or_path", name):
        for filled in fill_with_progress(open_weights(args), model, "Quantizing weights"):
            for key in filled:
                if layer := layers.pop(path := key.removesuffix(".weight"), None):
                    if args.has_adapter:
                        base.observe(key, layer.weight)
                    model.set_submodule(path, packing.pack(layer.to(device), dtype))
    return _finished(model, args, device)


def load_quantized(
    args: ModelArgument, config: Any, dtype: torch.dtype, device: torch.device, scheme: Scheme
) -> Any:
    model = build_empty(args, config, dtype)
    with explaining_load_errors("model_name_or_path", name := model_name(args)):
        reader = _quantized_reader(scheme)(fetch(name, args), scheme)
        reader.install_in(model, stays_quantized=not args.dequantize)
        for _ in fill_with_progress(reader, model, "Loading weights"):
            pass
    return _finished(model, args, device)


def open_weights(args: ModelArgument, scheme: Scheme | None = None) -> WeightReader:
    """A reader that gives floats, whatever the files hold."""
    with explaining_load_errors("model_name_or_path", name := model_name(args)):
        source = fetch(name, args)
        return _quantized_reader(scheme)(source, scheme) if scheme else WeightReader(source)


def _quantized_reader(scheme: Scheme) -> type[QuantizedReader]:
    if scheme.format in BLOCKWISE:
        return BitsAndBytesReader
    return Mxfp4Reader if scheme.format == MXFP4 else QuantizedReader


def build_empty(args: ModelArgument, config: Any, dtype: torch.dtype) -> Any:
    """A model whose weights are on `meta`, and whose buffers have values."""
    with init_empty_weights(include_buffers=False):
        return _build(args, config, dtype)


def build_deferred(args: ModelArgument, config: Any, dtype: torch.dtype, is_random: bool) -> Any:
    """A model on `meta` that is complete but for its weights' values."""
    # Some constructors draw random numbers, and a new adapter would then start differently.
    with torch.random.fork_rng([]):
        model = build_empty(args, config, dtype)
    model.tie_weights()
    if not is_random and (generation := read_generation_config("model_name_or_path", args)):
        model.generation_config = generation
    return model.eval()


def _finished(model: Any, args: ModelArgument, device: torch.device) -> Any:
    if generation := read_generation_config("model_name_or_path", args):
        model.generation_config = generation
    missing = {key for key, tensor in model.state_dict().items() if tensor.is_meta}
    model.tie_weights(missing_keys=missing, recompute_mapping=False)
    check_complete(
        model_name(args), [key for key, tensor in model.state_dict().items() if tensor.is_meta]
    )
    return model.to(device).eval()


def fill_with_progress(reader: WeightReader, model: Any, title: str) -> Iterator[list[str]]:
    is_off = None if is_progress_bar_enabled() else True  # None is off without a terminal
    yield from tqdm(reader.fill(model), title, len(reader.layers), leave=False, disable=is_off)


def model_name(args: ModelArgument) -> str:
    if not args.model_name_or_path:
        raise InputError("model_name_or_path is required.")
    return args.model_name_or_path


@hub_kernels.refusing_downloads()
def _build(args: ModelArgument, config: Any, dtype: torch.dtype) -> Any:
    with explaining_load_errors("model_name_or_path", args.model_name_or_path or ""):
        return auto_class(config).from_config(
            config, dtype=dtype, trust_remote_code=args.trust_remote_code
        )


def _refuse_lacking(name: str, **signs: str) -> None:
    if cause := why_unavailable(**signs):
        raise InputError(f"Cannot load model_name_or_path = {name!r}: {cause}.")


@contextmanager
def explaining_load_errors(field: str, name: str) -> Iterator[None]:
    try:
        yield
    except ScullerError:
        raise
    except QuantizationError as error:
        raise InputError(f"Cannot load {field} = {name!r}: {error}. Use another copy.") from None
    except Exception as error:  # the hub, safetensors, pickle and tokenizers share no base class
        if is_out_of_memory(error):
            raise
        if "trust_remote_code" in str(error):
            cause = "it comes with its own Python code. If you trust that, set trust_remote_code"
        else:
            place = "folder" if resolve_path(name).is_dir() else "repository"
            cause = (
                f"{first_line(error)}. Check that the {place} holds a complete Hugging Face model"
            )
        raise InputError(f"Cannot load {field} = {name!r}: {cause}.") from None
