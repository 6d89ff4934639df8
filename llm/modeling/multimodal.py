"""Multimodal wrappers: a text decoder, with vision or audio towers beside it.

Sculler trains and quantizes only the text side. It still loads the wrapper, and not the text model
alone, so that what it saves has the class and the tensor names of the checkpoint it came from.
"""

import re
from typing import Any

from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from llm.modeling.reward_model import is_reward_config, is_reward_model
from llm.modeling.structure import decoder_of, name_of

# Where wrappers keep the decoder and the head, in transformers 5 and in transformers 4.
_DECODER_PREFIX = re.compile(r"^(model\.language_model|language_model\.model)\.")
_HEAD_PREFIX = re.compile(r"^language_model\.(?=lm_head\b)")


def is_wrapper(config: Any) -> bool:
    if "text_config" not in config.sub_configs or config.is_encoder_decoder:
        return False
    return type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def auto_class(config: Any) -> Any:
    """The class that builds the model. A checkpoint may name a wrapper's text-only class."""
    if is_reward_config(config):
        return AutoModelForSequenceClassification
    causal_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    if is_wrapper(config) and config.architectures != [causal_class]:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def stock_class_name(model: Any) -> str | None:
    """What to import from transformers to load this model, or None if it has its own code."""
    if not type(model).__module__.startswith("transformers.models."):
        return None
    if is_reward_model(model):
        return "AutoModelForSequenceClassification"
    is_causal = type(model).__name__ == MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(
        model.config.model_type
    )
    return "AutoModelForCausalLM" if is_causal else type(model).__name__


def tower_tensors(model: Any) -> dict[str, Any]:
    """The weights and buffers that text never passes through, by name. Others have none."""
    if not is_wrapper(model.config):
        return {}
    parts = (model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings())
    text_side = tuple(f"{name_of(model, part)}." for part in parts)
    tensors = model.state_dict(keep_vars=True)
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(text_side)}


def text_only_name(name: str) -> str:
    """What a module or a weight is called in a text-only model, given its name in any wrapper."""
    return _HEAD_PREFIX.sub("", _DECODER_PREFIX.sub("model.", name))


def name_in(model: Any, name: str) -> str:
    """This model's name for a module or weight of the text side, from either kind of model."""
    first, _, rest = text_only_name(name).partition(".")
    decoder = decoder_of(model)
    if first == "model" and rest.partition(".")[0] in decoder._modules:
        return f"{name_of(model, decoder)}.{rest}".lstrip(".")
    if first == "lm_head" and is_wrapper(model.config):
        return f"{name_of(model, model.get_output_embeddings())}.{rest}".rstrip(".")
    return name
