"""A reward model is transformers' sequence classifier with one label: a decoder and `score`."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING

from llm.errors import InputError
from llm.modeling.structure import unwrap_peft
from llm.weight_formats.older_readers import add_older_tokenizer_keys

SCORE = "score"
_CLASS_SUFFIX = "ForSequenceClassification"


def is_reward_config(config: Any) -> bool:
    return any(name.endswith(_CLASS_SUFFIX) for name in config.architectures or ())


def is_reward_model(model: Any) -> bool:
    return type(unwrap_peft(model)).__name__.endswith(_CLASS_SUFFIX)


def reward_settings(config: Any, tokenizer: Any) -> dict[str, Any]:
    """The changes to a base model's config. The pad token decides where a score is read."""
    own = getattr(config, "pad_token_id", None)
    candidates = (tokenizer.pad_token_id, own, tokenizer.eos_token_id)
    return {"num_labels": 1, "pad_token_id": next((i for i in candidates if i is not None), None)}


def check_reward_model(model: Any, is_needed: bool) -> None:
    if is_reward_model(model) and not is_needed:
        raise not_a_language_model("This model")
    head = getattr(model, SCORE, None) if is_reward_model(model) else None
    if is_needed and (head is None or len(head.weight) != 1):
        raise InputError(
            "stage rm needs a sequence classifier with one label. Load the model with load_model, "
            "or with AutoModelForSequenceClassification and num_labels=1."
        )


def not_a_language_model(subject: str) -> InputError:
    return InputError(
        f"{subject} is a reward model, so it writes no text. Use it with `sculler finetune --stage "
        "rm`, or choose a language model."
    )


def make_reward_config(config: Any) -> Any:
    """Changes a language model's config in place. Returns the class that it then names."""
    if (
        "text_config" in config.sub_configs
        or type(config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    ):
        raise _unsupported(config)
    cls = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]
    config.update({"num_labels": 1, "architectures": [cls.__name__]})
    return cls


def with_score_head(model: Any, device: torch.device) -> Any:
    """A classifier around this language model's decoder, with a new head in place of the old."""
    config = model.config
    with torch.device("meta"):
        classifier = make_reward_config(config)(config)
    if dict(classifier.named_children()).keys() != {classifier.base_model_prefix, SCORE}:
        raise _unsupported(config)
    setattr(classifier, classifier.base_model_prefix, model.base_model)
    # As transformers draws it, but the same on every device and under every parallel layout.
    generator = torch.Generator().manual_seed(torch.initial_seed())
    weight = torch.randn(classifier.score.weight.shape, generator=generator, device="cpu")
    weight *= getattr(config, "initializer_range", 0.02)
    classifier.score.weight = nn.Parameter(weight.to(device))
    classifier.name_or_path = model.name_or_path
    return classifier.train(model.training)


def score(model: Any, hidden: Tensor) -> Tensor:
    """[rows, hidden size] to [rows, 1], without autocast: in 16 bits, close rewards would tie."""
    with torch.autocast(hidden.device.type, enabled=False):
        return model.score(hidden.to(model.score.weight.dtype))


def save_reward_tokenizer(tokenizer: Any, config: Any, folder: Path) -> None:
    """A padded batch must be padded with the token that the model skips."""
    if config.pad_token_id not in (None, tokenizer.pad_token_id):
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.pad_token_id = config.pad_token_id
    tokenizer.save_pretrained(folder)
    add_older_tokenizer_keys(folder)


def _unsupported(config: Any) -> InputError:
    return InputError(
        f"stage rm: transformers has no plain sequence classifier for {config.model_type} models. "
        "Choose another model."
    )
