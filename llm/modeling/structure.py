"""Finds the parts of a transformers model, whatever its family calls them."""

from typing import Any

from peft import PeftModel
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from llm.errors import InputError
from quantization.experts import Experts
from quantization.plan import ROUTERS, is_plain_linear

LINEAR = (nn.Linear, Conv1D)

_ATTENTION = ("self_attn", "attn", "attention", "self_attention")


def unwrap_peft(model: Any) -> Any:
    """The transformers model inside any adapter."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def all_modules(model: nn.Module) -> list[Any]:
    """A faster `modules()`, in another order. Each training step calls it several times."""
    modules: list[Any] = [model]
    for module in modules:
        modules += [child for child in module._modules.values() if child is not None]
    return modules


def all_weights(model: nn.Module) -> list[Tensor]:
    """A faster `parameters()`, in another order."""
    found = {id(w): w for module in all_modules(model) for w in module._parameters.values()}
    return [weight for weight in found.values() if weight is not None]


def output_head(model: Any) -> Any:
    """The layer that gives a language model's logits, or a reward model's score."""
    return model.get_output_embeddings() or getattr(model, "score", None)


def decoder_of(model: Any) -> Any:
    """The module that has the decoder layers. In a few families, `get_decoder()` is another."""
    decoder, head = model.get_decoder(), output_head(model)
    if decoder is head:
        return model.base_model
    return getattr(decoder, "model", decoder) if head in decoder.children() else decoder


def decoder_layers(model: Any, purpose: str) -> nn.ModuleList:
    """`purpose` is the argument that needs the layers, for the error message."""
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    for module in decoder_of(model).modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return module
    raise InputError(
        f"{purpose}: this {model.config.model_type} model has no plain list of layers. "
        "Do without that, or choose another model."
    )


def attention_of(layer: nn.Module) -> nn.Module | None:
    """A decoder layer's attention module. In a hybrid model, many layers have none."""
    children = layer.named_children()
    return next((m for name, m in children if name in _ATTENTION or hasattr(m, "is_causal")), None)


def decoder_linears(model: Any) -> dict[str, Any]:
    """The decoder's linear layers by name, except the output head, MoE routers and experts."""
    inside = set(decoder_of(model).modules()) - {output_head(model)}
    inside -= {part for each in inside if isinstance(each, Experts) for part in each.modules()}
    return {
        name: module
        for name, module in model.named_modules()
        if module in inside and is_plain_linear(module) and leaf_name(name) not in ROUTERS
    }


def expert_weights(model: Any) -> dict[str, nn.Parameter]:
    """An MoE's fused experts by name. They are 3-D parameters, and not linear layers."""
    return {name: p for name, p in model.named_parameters() if ".experts." in name and p.ndim == 3}


def max_positions(config: Any) -> int | None:
    """The longest text that the model is made for, if it has a limit."""
    text = config.get_text_config()
    positions = getattr(text, "max_position_embeddings", None)
    if not positions or positions < 0:
        return None
    rope = getattr(text, "rope_parameters", None) or {}
    return int(positions * (rope["factor"] if rope.get("rope_type") == "dynamic" else 1))


def rope_rescaling_length(config: Any) -> int | None:
    """The length past which RoPE depends on the batch's longest sequence, if there is one."""
    rope = getattr(config, "rope_parameters", None) or {}
    for each in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if each.get("rope_type") == "longrope":
            return each["original_max_position_embeddings"]
        if each.get("rope_type") == "dynamic":
            return config.max_position_embeddings
    return None


def name_of(model: nn.Module, module: nn.Module) -> str:
    return next(name for name, other in model.named_modules() if other is module)


def embedding_and_head_names(model: Any) -> tuple[str, str]:
    """The names of the embedding and the output head."""
    embedding, head = model.get_input_embeddings(), output_head(model)
    return name_of(model, embedding), name_of(model, head)


def eos_token_ids(generation_config: Any) -> list[int]:
    """The config's `eos_token_id`, which may be one token, a list or None, as a list."""
    ids = generation_config.eos_token_id
    return [ids] if isinstance(ids, int) else list(ids or ())


def is_tied(model: Any) -> bool:
    return model.get_input_embeddings().weight is output_head(model).weight


def untie(config: Any) -> None:
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False


def leaf_name(name: str) -> str:
    return name.rpartition(".")[2]


def matches_target(name: str, target: str) -> bool:
    """PEFT's rule: a target matches a module whose dotted name ends with it."""
    return f".{name}".endswith(f".{target}")


def is_inside_module(name: str, target: str) -> bool:
    return f".{target}." in f".{name}."
