"""Adds new tokens to a tokenizer, and gives them their rows in the embedding and the head."""

from collections.abc import Iterator
from typing import Any

import torch

from llm.arguments import ModelArgument
from llm.errors import InputError
from llm.modeling.loading import byte_level, pretrained


def asked_tokens(args: ModelArgument) -> list[str]:
    return [*(args.new_tokens or ()), *(args.new_special_tokens or ())]


def add_tokens(tokenizer: Any, args: ModelArgument) -> None:
    known = tokenizer.get_vocab() if asked_tokens(args) else {}
    new = [token for token in asked_tokens(args) if token not in known]
    if garbled := [token for token in new if byte_level.is_garbled(tokenizer, token)]:
        config = pretrained.load_config(args) if args.model_name_or_path else None
        can_add = byte_level.keeps_saved_decoder(config)
        new = [t for t in new if t not in garbled or (can_add and len(_pieces(tokenizer, t)) > 1)]
    if args.lora_path and new:
        raise InputError(
            f"The adapter in lora_path has no row for the new token {new[0]!r}. Merge it with "
            "`sculler merge`, and tune the merged model."
        )
    for tokens, special in ((args.new_tokens, False), (args.new_special_tokens, True)):
        tokenizer.add_tokens([t for t in tokens or () if t in new], special_tokens=special)
    byte_level.fix_decoder(tokenizer)


def asked_ids(tokenizer: Any, args: ModelArgument) -> dict[str, int]:
    """The id of each token that was asked for, and that the tokenizer now has."""
    ids = {}
    for token in asked_tokens(args):
        if not byte_level.is_garbled(tokenizer, token):
            ids[token] = tokenizer.convert_tokens_to_ids(token)
        elif len(pieces := _pieces(tokenizer, token)) == 1:
            ids[token] = pieces[0]
    return ids


def split_token_warnings(tokenizer: Any, args: ModelArgument) -> Iterator[str]:
    ids = asked_ids(tokenizer, args)
    if left := [token for token in asked_tokens(args) if token not in ids]:
        yield (
            f"{', '.join(left):.200}: each is learned as several tokens. As one token, "
            "transformers would decode its accented letters wrongly for this model."
        )


def _pieces(tokenizer: Any, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False)


def grow_embeddings(model: Any, rows: int) -> None:
    """Grows to exactly `rows` rows, as `AutoPeftModel` does for an adapter's tokenizer."""
    if rows > len(model.get_input_embeddings().weight):
        model.resize_token_embeddings(rows, mean_resizing=False)


@torch.no_grad()
def init_new_rows(model: Any, known: int, rows: int) -> None:
    """Initializes the rows from `known` to `rows` near the mean of the known rows."""
    grow_embeddings(model, rows)
    layers = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    for weight in dict.fromkeys(weight for layer in layers for weight in layer.parameters()):
        if rows > known and not weight.is_meta:
            spread, mean = torch.std_mean(weight[:known], 0)
            noise = torch.randn(weight[known:rows].shape).to(weight)
            weight[known:rows] = mean + 0.1 * spread * noise
