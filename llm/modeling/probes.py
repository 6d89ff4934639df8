"""Short forward passes that test what we assume of a model, where no `ModelSpec` says it."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from llm.errors import InputError, first_line
from llm.modeling.devices import is_out_of_memory
from llm.modeling.precision import Precision

_LENGTH = 12


def check_causal(model: Any) -> None:
    """Refuses a model whose logits depend on later tokens, since it would see its own labels."""
    tokens, name = _tokens(model), f"This {model.config.model_type} model"
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            whole, start = (
                model(input_ids=row, use_cache=False).logits[0, : _LENGTH // 2]
                for row in (tokens, tokens[:, : _LENGTH // 2])
            )
    except Exception as error:  # the model's own code may raise anything
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"{name} does not run on text alone: {first_line(error)}. Choose a causal language "
            "model."
        ) from None
    if _differ(whole, start, model.dtype, loose=0.2):
        raise InputError(
            f"{name} is not causal: what it predicts depends on the tokens that follow. Choose a "
            "causal language model."
        )


def overflows(model: Any, precision: Precision) -> bool:
    """A model's largest activations hardly depend on the text, so a few tokens bring them out."""
    tokens = _tokens(model)
    with torch.no_grad(), torch.random.fork_rng(devices=[]), precision.autocast(tokens.device):
        return not model(input_ids=tokens, use_cache=False).logits.isfinite().all()


def connect_gradients(model: Any) -> None:
    """Reversible layers give their weights a gradient only if their input asks for one too."""
    with torch.enable_grad(), torch.random.fork_rng(devices=[]):
        if not model(input_ids=_tokens(model), use_cache=False).logits.requires_grad:
            model.enable_input_require_grads()


def ignores_left_padding(model: Any) -> bool:
    """Whether `generate` gives a padded row the logits of that row alone.

    Some models take no position ids, and some recurrent ones read no attention mask.
    """
    row = _tokens(model)
    padded = torch.cat([torch.zeros_like(row), row], 1)
    config = GenerationConfig(
        max_new_tokens=2, pad_token_id=0, output_logits=True, return_dict_in_generate=True
    )
    alone, after_padding = (
        model.generate(
            input_ids=each,
            attention_mask=each.ne(0).long(),
            generation_config=config,
            synced_gpus=False,
        )
        for each in (row, padded)
    )
    return not _differ(alone.logits[0], after_padding.logits[0], model.dtype, loose=0.03)


def _tokens(model: Any) -> Tensor:
    embedding = model.get_input_embeddings().weight
    return (torch.arange(_LENGTH, device=embedding.device) * 7 % (len(embedding) - 3) + 3)[None]


def _differ(first: Tensor, second: Tensor, dtype: torch.dtype, loose: float) -> bool:
    """Whether logits [tokens, vocabulary] differ by more than rounding explains.

    `loose` is the relative error allowed where products are not computed in full fp32.
    """
    is_exact = dtype == torch.float32 and first.device.type == "cpu"
    first, second = first.float(), second.float()
    errors = (first - second).norm(dim=-1) / (first - first.mean(-1, keepdim=True)).norm(dim=-1)
    # The median, since rounding can send a token to another expert.
    return bool(errors.median() > (1e-3 if is_exact else loose))
