"""Gives new tokens their rows in the embedding and the output head, and finds untrained rows."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from llm.arguments import ModelArgument
from llm.errors import InputError
from llm.modeling.anatomy import core_of

# A row this much like another gives nearly the same logit, whatever the layers below it learn.
# The cosine for SmolLM2's end of turn is 0.9999 in the base model, and 0.991 once it is trained.
_ALIKE = 0.999
_ROWS_AT_ONCE = 2**13


def asked_tokens(args: ModelArgument) -> list[str]:
    return [*(args.new_tokens or ()), *(args.new_special_tokens or ())]


def add_tokens(tokenizer: Any, args: ModelArgument) -> None:
    known = tokenizer.get_vocab() if asked_tokens(args) else {}
    if args.lora_path and (missing := [t for t in asked_tokens(args) if t not in known]):
        raise InputError(
            f"The adapter in lora_path has no row for the new token {missing[0]!r}. Merge it with "
            "`sculler merge`, and tune the merged model."
        )
    for tokens, special in ((args.new_tokens, False), (args.new_special_tokens, True)):
        if new := [token for token in tokens or () if token not in known]:
            tokenizer.add_tokens(new, special_tokens=special)


def grow(model: Any, rows: int) -> None:
    """To exactly that many, which is what `AutoPeftModel` does for an adapter's tokenizer."""
    if rows > len(model.get_input_embeddings().weight):
        model.resize_token_embeddings(rows, mean_resizing=False)


@torch.no_grad()
def start_rows(model: Any, known: int, rows: int) -> None:
    """Rows from `known` to `rows` start near the mean of those before, spare ones included."""
    grow(model, rows)
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    for weight in dict.fromkeys(weight for layer in layers for weight in layer.parameters()):
        if rows > known and not weight.is_meta:
            spread, mean = torch.std_mean(weight[:known], 0)
            noise = torch.randn(weight[known:rows].shape).to(weight)
            weight[known:rows] = mean + 0.1 * spread * noise


@torch.no_grad()
def untrained(model: Any, tokens: Sequence[int]) -> Iterator[int]:
    """Those of the tokens whose output row is frozen, and is zero or nearly another's copy."""
    head = core_of(model).get_output_embeddings()
    if head is None or not tokens:
        return
    if rows := getattr(head, "token_adapter", None):
        tokens = [token for token in tokens if token not in rows.token_indices["default"]]
    elif any(weight.requires_grad for weight in head.parameters()):
        return
    weight: Tensor = head.weight
    own = F.normalize(weight[list(tokens)].float())
    parts = [F.normalize(part.float()) @ own.T > _ALIKE for part in weight.split(_ROWS_AT_ONCE)]
    twins = torch.cat(parts).sum(0).tolist()
    yield from (token for token, count in zip(tokens, twins, strict=True) if count != 1)
