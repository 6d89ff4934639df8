"""Reads quantized models: GPTQ, AWQ, compressed-tensors and our own format."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from llm.arguments import ModelArgument
from llm.errors import InputError
from llm.modeling.loading.base_changes import BaseChanges
from llm.modeling.loading.weight_reader import WeightReader, find_module
from llm.modeling.multimodal import is_wrapper
from llm.modeling.structure import LINEAR, decoder_linears
from llm.modeling.tuners.qlora import grid_linear
from quantization import formats
from quantization.errors import QuantizationError
from quantization.experts import DOWN, Experts, is_fused_experts, split_experts, stack_weights
from quantization.formats import sculler
from quantization.formats.scheme import QuantizedLayer, Scheme, Tensors, require
from quantization.grid import Grid
from quantization.input_sites import weight_matrix
from quantization.input_transform import InputTransform
from quantization.naming import FileNames

MXFP4 = "mxfp4"


def scheme_of(config: Any) -> Scheme | None:
    written = getattr(config, "quantization_config", None)
    if not written:
        return None
    if written.get("quant_method") == MXFP4:
        return Scheme(MXFP4, Grid(4, 32))
    if written.get("load_in_4bit"):  # bitsandbytes. Each layer names its own block size
        return Scheme(require(written, "bnb_4bit_quant_type", "fp4", "nf4"), Grid(4, 64))
    return formats.parse(written)


def pop_scheme(config: Any) -> Scheme | None:
    """Removes the scheme from the config, or transformers and PEFT would use their own layers."""
    scheme = scheme_of(config)
    vars(config).pop("quantization_config", None)
    return scheme


def is_dequantized(scheme: Scheme, args: ModelArgument) -> bool:
    return args.dequantize or scheme.format == MXFP4


def is_trainable(scheme: Scheme | None, args: ModelArgument) -> bool:
    """Whether it loads as an ordinary float model, which can be trained and saved whole."""
    return not scheme or (is_dequantized(scheme, args) and not _transforms_inputs(scheme))


def check_trainable(scheme: Scheme | None, args: ModelArgument) -> None:
    if scheme and not is_trainable(scheme, args):
        way_out = "train the float model" if _transforms_inputs(scheme) else "set dequantize"
        raise InputError(
            f"{args.model_name_or_path} is quantized, so only an adapter can be trained on it. "
            f"Set lora, or {way_out}."
        )


def without_second_quantization(changes: BaseChanges, scheme: Scheme | None) -> BaseChanges:
    """Refuses to quantize a quantized model, unless its files hold the format that is asked for."""
    if not (scheme and changes.packing):
        return changes
    if changes.packing.weight_quantize_algo != scheme.format:
        raise InputError("The model is quantized already. Set weight_quantize_algo to none.")
    return dataclasses.replace(changes, packing=None)


def check_mergeable(scheme: Scheme | None, name: str) -> None:
    if scheme and scheme.format == sculler.NAME:
        raise InputError(
            f"{name} transforms its layers' inputs, so it cannot become a float model. Set "
            "model_name_or_path to the model that it was made from."
        )


def quantize_like(model: Any, scheme: Scheme) -> None:
    """Gives a random model, or one without weights, the layers of a file in this scheme."""
    split_experts(model, lambda name: is_fused_experts(model.get_submodule(name)))
    experts = (each for each in model.modules() if isinstance(each, Experts))
    layers = {
        *decoder_linears(model).values(),
        *(part for each in experts for part in each.modules()),
    }
    for name, layer in list(model.named_modules()):
        is_linear = layer in layers and isinstance(layer, LINEAR)
        if is_linear and scheme.grid.fits(weight_matrix(layer).shape):
            weight = scheme.grid.round(weight_matrix(layer).detach())
            model.set_submodule(name, grid_linear(weight, scheme.grid, layer.bias, model.dtype))


class QuantizedReader(WeightReader):
    """Dequantizes weights to floats. Input transforms are ignored unless `install_in` is called."""

    def __init__(self, source: str, scheme: Scheme) -> None:
        self.scheme, self.stays_quantized = scheme, False
        self._modules: dict[str, str] = {}
        # The tensors of the input transforms that have been read, by their layers' names.
        self.transforms: dict[str, Tensors] = {}
        # The experts that are apart in the files, though transformers reads them only stacked:
        # for each matrix its module of experts, and for each of those, its matrices.
        self._stack_of: dict[str, str] = {}
        self._stacks: dict[str, list[dict[int, str]]] = {}
        super().__init__(source)
        self._installed: set[str] = set()

    def install_in(self, model: Any, stays_quantized: bool) -> None:
        """Makes `fill` build layers that compute exactly what the file describes."""
        self.stays_quantized = stays_quantized
        self._learn_names(model)
        if stays_quantized or _transforms_inputs(self.scheme):
            layers = self._quantized_layers(self._tensor_files.places)
            names = {self._module(model, key) for key in layers}
            split_experts(model, lambda experts: f"{experts}.0.{DOWN}" in names)
            linears = {name for name, layer in model.named_modules() if isinstance(layer, LINEAR)}
            self._installed = names & linears

    def model_names(self, model: Any) -> dict[str, str | None]:
        self._learn_names(model)
        names = super().model_names(model)
        for key in (key for key, name in names.items() if name is None):
            matrix = self._module(model, key.rpartition(".")[0])
            if matrix in self._stack_of:  # any of the stacks will do, since a layer is read whole
                names[key] = f"{self._stack_of[matrix]}.down_proj"
        return names

    def _quantized_layers(self, keys: Iterable[str]) -> list[str]:
        mark = f".{formats.FORMATS[self.scheme.format].MARK}"
        return [key.removesuffix(mark) for key in keys if key.endswith(mark)]

    def _check_shape(self, name: str, layer: Any, shape: Sequence[int]) -> None:
        if tuple(shape) != weight_matrix(layer).shape:
            raise QuantizationError(f"{name} does not have the shape that config.json gives it")

    def _float_key(self, key: str) -> str:
        layer, _, field = key.rpartition(".")
        codec = formats.FORMATS[self.scheme.format]
        is_part = field in codec.FIELDS and f"{layer}.{codec.MARK}" in self._tensor_files.places
        return f"{layer}.weight" if is_part else key

    def _tensors(self, model: Any, keys: Iterable[str]) -> dict[str, Tensor]:
        tensors = super()._tensors(model, keys)
        apart: dict[str, Tensor] = {}
        for key, stored in formats.take_layers(tensors, self.scheme).items():
            name = self._module(model, key) if model else key
            self.transforms[name] = stored.inputs
            if name in self._installed:
                self._install(model, name, stored, tensors.pop(f"{key}.bias", None))
            elif name in self._stack_of:
                apart[name] = stored.weight.values()
            else:
                is_conv = isinstance(find_module(model, name), Conv1D)
                values = stored.weight.values()
                tensors[f"{key}.weight"] = values.T.contiguous() if is_conv else values
        for name in {self._stack_of[matrix] for matrix in apart}:
            experts = [{k: apart.pop(n) for k, n in each.items()} for each in self._stacks[name]]
            tensors |= {
                f"{name}.{k}": v
                for k, v in stack_weights(model.get_submodule(name), experts).items()
            }
        return tensors

    def _install(self, model: Any, name: str, stored: QuantizedLayer, bias: Tensor | None) -> None:
        layer, dtype = model.get_submodule(name), model.dtype
        self._check_shape(name, layer, stored.weight.levels.shape)
        # auto-gptq writes a bias of zeros for a layer that has none.
        if bias is not None and (layer.bias is not None or bias.any()):
            layer.bias = nn.Parameter(bias.to(dtype))
        if self.stays_quantized and layer is not model.get_output_embeddings():
            layer = grid_linear(stored.weight, stored.grid or self.scheme.grid, layer.bias, dtype)
            model.set_submodule(name, layer)
        else:
            layer.weight = nn.Parameter(torch.empty(layer.weight.shape, dtype=dtype))
            weight_matrix(layer).detach().copy_(stored.weight.values())
        if self.scheme.activations or stored.inputs:
            is_dynamic = self.scheme.activations == "dynamic"
            InputTransform(is_dynamic, self.scheme.grid, **stored.inputs).attach(layer)

    def _module(self, model: Any, key: str) -> str:
        """The model's name for a layer of the file, which may lack the base model's prefix."""
        self._learn_names(model)
        return self._modules.get(key) or self._modules.get(f"{model.base_model_prefix}.{key}", key)

    def _learn_names(self, model: Any) -> None:
        """Call it before `fill`, which makes the model forget its unused conversions."""
        if self._modules:
            return
        if is_wrapper(model.config):
            self.restore_names_on_saving(model, split_experts=True)
        names = FileNames(model)
        self._modules = {file: name for name, file in names.items()}
        self._stacks = {name: names.experts[name] for name in names.always_stacked}
        for name, experts in self._stacks.items():
            self._stack_of |= {matrix: name for each in experts for matrix in each.values()}


def _transforms_inputs(scheme: Scheme) -> bool:
    return bool(scheme.activations) or scheme.format == sculler.NAME
