"""Reads quantized models: GPTQ, AWQ, compressed-tensors and our own format."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from llm.arguments import ModelArgument
from llm.errors import InputError
from llm.modeling.loading.weight_reader import WeightReader
from llm.modeling.structure import LINEAR, decoder_linears
from llm.modeling.tuners.qlora import BaseQuantization, GridLinear
from quantization import formats
from quantization.errors import QuantizationError
from quantization.experts import Experts, split_experts
from quantization.formats import sculler
from quantization.formats.scheme import QuantizedLayer, Scheme
from quantization.input_sites import weight_matrix
from quantization.input_transform import InputTransform
from quantization.naming import file_names


def scheme_of(config: Any) -> Scheme | None:
    written = getattr(config, "quantization_config", None)
    return formats.parse(written) if written else None


def pop_scheme(config: Any, packing: BaseQuantization | None = None) -> Scheme | None:
    """Removes the scheme from the config, or transformers and PEFT would use their own layers.

    `packing` is what QLoRA would do to the model. That is refused if it is quantized already.
    """
    if (scheme := scheme_of(config)) and packing:
        raise InputError("The model is quantized already. Set weight_quantize_algo to none.")
    vars(config).pop("quantization_config", None)
    return scheme


def is_trainable(scheme: Scheme | None, args: ModelArgument) -> bool:
    """Whether it loads as an ordinary float model, which can be trained and saved whole."""
    return not scheme or (args.dequantize and not _transforms_inputs(scheme))


def check_trainable(scheme: Scheme | None, args: ModelArgument) -> None:
    if scheme and not is_trainable(scheme, args):
        way_out = "train the float model" if _transforms_inputs(scheme) else "set dequantize"
        raise InputError(
            f"{args.model_name_or_path} is quantized, so only an adapter can be trained on it. "
            f"Set lora, or {way_out}."
        )


def check_mergeable(scheme: Scheme | None, name: str) -> None:
    if scheme and scheme.format == sculler.NAME:
        raise InputError(
            f"{name} transforms its layers' inputs, so it cannot become a float model. Set "
            "model_name_or_path to the model that it was made from."
        )


def quantize_like(model: Any, scheme: Scheme) -> None:
    """Gives a random model, or one without weights, the layers of a file in this scheme."""
    split_experts(model)
    experts = (each for each in model.modules() if isinstance(each, Experts))
    layers = {
        *decoder_linears(model).values(),
        *(part for each in experts for part in each.modules()),
    }
    for name, layer in list(model.named_modules()):
        is_linear = layer in layers and isinstance(layer, LINEAR)
        if is_linear and not weight_matrix(layer).shape[1] % (scheme.grid.group_size or 1):
            weight = scheme.grid.round(weight_matrix(layer).detach())
            model.set_submodule(name, GridLinear(weight, scheme.grid, layer.bias, model.dtype))


class QuantizedReader(WeightReader):
    """Dequantizes weights to floats. Input transforms are ignored unless `install_in` is called."""

    def __init__(self, source: str, scheme: Scheme, **hub: Any) -> None:
        super().__init__(source, **hub)
        self.scheme, self.stays_quantized = scheme, False
        self._modules: dict[str, str] = {}
        self._installed: set[str] = set()

    def install_in(self, model: Any, stays_quantized: bool) -> None:
        """Makes `fill` build layers that compute exactly what the file describes."""
        self.stays_quantized, mark = stays_quantized, f".{formats.FORMATS[self.scheme.format].MARK}"
        if stays_quantized or _transforms_inputs(self.scheme):
            keys = (key for layer in self.layers.values() for key in layer if key.endswith(mark))
            names = {self._module(model, key.removesuffix(mark)) for key in keys}
            split_experts(model, lambda experts: f"{experts}.0.0" in names)
            linears = {name for name, layer in model.named_modules() if isinstance(layer, LINEAR)}
            self._installed = names & linears

    def _tensors(self, model: Any, layer: str) -> dict[str, Tensor]:
        tensors, modules = super()._tensors(model, layer), dict(model.named_modules())
        for key, stored in formats.take_layers(tensors, self.scheme).items():
            name = self._module(model, key)
            if name in self._installed:
                self._install(model, name, stored, tensors.pop(f"{key}.bias", None))
            else:
                is_conv = isinstance(modules.get(name), Conv1D)
                values = stored.weight.values()
                tensors[f"{key}.weight"] = values.T.contiguous() if is_conv else values
        return tensors

    def _install(self, model: Any, name: str, stored: QuantizedLayer, bias: Tensor | None) -> None:
        layer, dtype = model.get_submodule(name), model.dtype
        if stored.weight.levels.shape != weight_matrix(layer).shape:
            raise QuantizationError(f"{name} does not have the shape that config.json gives it")
        # auto-gptq writes a bias of zeros for a layer that has none.
        if bias is not None and (layer.bias is not None or bias.any()):
            layer.bias = nn.Parameter(bias.to(dtype))
        if self.stays_quantized and layer is not model.get_output_embeddings():
            layer = GridLinear(stored.weight, self.scheme.grid, layer.bias, dtype)
            model.set_submodule(name, layer)
        else:
            layer.weight = nn.Parameter(torch.empty(layer.weight.shape, dtype=dtype))
            weight_matrix(layer).detach().copy_(stored.weight.values())
        if self.scheme.activations or stored.inputs:
            InputTransform(self.scheme.activations == "dynamic", **stored.inputs).attach(layer)

    def _module(self, model: Any, key: str) -> str:
        """The model's name for a layer of the file, which may lack the base model's prefix."""
        if not self._modules:
            self._modules = {file: name for name, file in file_names(model).items()}
        return self._modules.get(key) or self._modules.get(f"{model.base_model_prefix}.{key}", key)


def _transforms_inputs(scheme: Scheme) -> bool:
    return bool(scheme.activations) or scheme.format == sculler.NAME
