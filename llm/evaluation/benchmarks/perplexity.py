"""Perplexity over consecutive windows of a text."""

from typing import Any

from llm.arguments import DataArgument, TaskArgument
from llm.data.chat.encoder import Encoder, Tokens
from llm.data.long_texts import encode_texts
from llm.errors import InputError
from llm.evaluation.benchmarks.loading import PerplexityText, digest
from llm.evaluation.heldout_loss import perplexity_of
from llm.evaluation.inference_runner import InferenceRunner
from llm.inference.scoring import ScoringRequest

_USUAL_LENGTH = 2048
_SCORING = {
    "every_token": "exp of the mean loss of every token that follows another, or BOS",
    "whole_windows": "exp of the mean loss in consecutive windows, without special tokens",
}


def perplexity(
    text: PerplexityText, answers: InferenceRunner, args: TaskArgument, fallbacks: list[str]
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The task's part of a report, and each window's loss."""
    length = args.ppl_length or min(_USUAL_LENGTH, answers.engine.positions)
    (tokens,) = encode_texts(answers.tokenizer, [text.text])
    if len(tokens) < 2:
        raise InputError(f"{text.source} has fewer than two tokens. Give a longer text.")
    opening, protocol = _opening(answers), {}
    if args.ppl_protocol == "every_token":
        length = min(length, len(opening + tokens))
        windows = _every_token(tokens, opening, length)
        protocol["token_fingerprint"] = digest(str(opening + tokens))  # tokenizers do not compare
    else:
        length = min(length, len(tokens))
        starts = range(0, len(tokens) - length + 1, length)
        windows = [ScoringRequest([tokens[n]], [tokens[n + 1 : n + length]]) for n in starts]
        if opening:
            fallbacks.append("ppl: whole_windows gives no window the BOS that this model expects.")
    if length < (args.ppl_length or 0):
        fallbacks.append(
            f"ppl: the text has {length:,} tokens, so that is its one window's length."
        )
    windows = windows[: args.limit]
    with answers.counting("ppl", len(windows)):
        totals = [-total for (total,) in answers.scores(windows)]
    sizes = [len(window.continuations[0]) for window in windows]
    # A first token that is only read is not left over.
    is_whole = args.ppl_protocol == "whole_windows"
    reached = len(windows) * length if is_whole else sum(sizes) + (0 if opening else 1)
    part = {
        "source": text.source,
        "protocol": {
            "split": text.split,
            "data_fingerprint": digest(text.text),
            "window": length,
            "limit": args.limit,
            "scoring": _SCORING[args.ppl_protocol],
            **protocol,
        },
        "counts": {
            "windows": len(windows),
            "tokens": len(tokens),
            "tokens_scored": sum(sizes),
            "tokens_left_over": len(tokens) - reached,
        },
        "scores": {"perplexity": perplexity_of(sum(totals) / sum(sizes))},
    }
    return part, [
        {"task": "ppl", "number": number, "loss": total / size, "tokens": size}
        for number, (total, size) in enumerate(zip(totals, sizes, strict=True), 1)
    ]


def _every_token(tokens: Tokens, opening: Tokens, length: int) -> list[ScoringRequest]:
    """Each window starts with BOS or, for a model without one, with the last window's end."""
    room = max(length - (len(opening) or 1), 1)
    starts = range(0 if opening else 1, len(tokens), room)
    return [ScoringRequest(opening or [tokens[n - 1]], [tokens[n : n + room]]) for n in starts]


def _opening(answers: InferenceRunner) -> Tokens:
    """Gemma needs its BOS, even where its tokenizer leaves that to the chat template."""
    opening, bos = (
        Encoder(answers.tokenizer, DataArgument()).start_tokens,
        answers.tokenizer.bos_token_id,
    )
    is_gemma = answers.engine.runner.config.model_type.startswith("gemma")
    return [bos] if is_gemma and not opening and bos is not None else opening
