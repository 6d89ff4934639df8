"""Finds, without any weights, where transformers' loader would fail on a quantized model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightConverter

from llm.weight_formats.shards import file_conversions
from quantization.plan import LayerPlan


def needs_float_weights(plan: LayerPlan, replaces_layers: bool) -> bool:
    """Whether the family's initialization, which every load runs, reads a packed layer's `weight`.

    GPTQ and AWQ put layers of another class in their place, and compressed-tensors keeps the class.
    """
    above = (each for name, each in plan.model.named_modules() if plan.stack.startswith(name))
    initialize = [each for each in above if isinstance(each, PreTrainedModel)][-1]._init_weights
    kinds = {
        tuple(targets): layer for layer, targets in zip(plan.layers, plan.targets, strict=True)
    }
    for targets, layer in kinds.items():
        names = [name for name in targets if ".experts." not in f".{name}"]
        # The float layers are initialized on `meta`, so only the buffers could change.
        with _packed(layer, names, replaces_layers), torch.no_grad(), torch.device("meta"):
            for name, module in layer.named_modules():
                if any(each == name or each.startswith(f"{name}.") or not name for each in names):
                    try:
                        initialize(module)
                    except AttributeError:
                        return True
                    except (RuntimeError, TypeError):  # it needs values, which `meta` does not have
                        continue
    return False


def dequantizing_converters(model: Any) -> list[WeightConverter]:
    """The converters that join or cut `weight` tensors as they load.

    Under compressed-tensors, transformers makes each of them unpack its inputs, and except in an
    FP8 model, it then drops those that are plain floats.
    """
    return [each for each in file_conversions(model) if _reads_weights(each)]


def converted_floats(plan: LayerPlan) -> list[str]:
    """The model's float tensors that such a converter would make."""
    backwards = [each.reverse_transform() for each in dequantizing_converters(plan.model)]
    names = (name for name, _ in plan.model.named_parameters())
    floats = (name for name in names if name.removesuffix(".weight") not in plan.rounded)
    return [name for name in floats if any(each.rename_source_key(name)[1] for each in backwards)]


def always_converted(plan: LayerPlan) -> str | None:
    """A float tensor that goes through such a converter even under its name in the model."""
    converters = dequantizing_converters(plan.model)
    names = converted_floats(plan)
    return next((n for n in names if any(c.rename_source_key(n)[1] for c in converters)), None)


def save_floats_unconverted(model: Any) -> None:
    """Makes the model's float tensors be saved as it holds them, so that they pass no converter."""
    model._weight_conversions = [
        each for each in file_conversions(model) if not _reads_weights(each)
    ]


def _reads_weights(conversion: Any) -> bool:
    sources = conversion.source_patterns
    return isinstance(conversion, WeightConverter) and all(
        source.removesuffix("$").endswith(".weight") for source in sources
    )


@contextmanager
def _packed(layer: nn.Module, names: list[str], replaces_layers: bool) -> Iterator[None]:
    """Takes the weights of these linear layers away, and all buffers' values."""
    linears = {name: layer.get_submodule(name) for name in names}
    weights = {name: each._parameters.pop("weight") for name, each in linears.items()}
    buffers = {module: module._buffers for module in layer.modules()}
    for module, own in buffers.items():
        module._buffers = {
            key: each if each is None else each.to("meta") for key, each in own.items()
        }
    for name in names if replaces_layers else ():
        layer.set_submodule(name, nn.Module())
    try:
        yield
    finally:
        for module, own in buffers.items():
            module._buffers = own
        for name, linear in linears.items():
            linear._parameters = {"weight": weights[name], **linear._parameters}
            layer.set_submodule(name, linear)
