"""Perplexity over consecutive windows of a text."""

from typing import Any

from llm.arguments import DataArgument, TaskArgument
from llm.data.chat.encoder import Encoder, Tokens
from llm.data.long_texts import encode_texts
from llm.errors import InputError
from llm.evaluation.benchmarks.loading import PerplexityText
from llm.evaluation.inference_runner import InferenceRunner
from llm.inference.scoring import ScoringRequest
from llm.objectives.sft import perplexity_of
from llm.stored import digest

_DEFAULT_LENGTH = 2048
_SCORING = {
    "every_token": "exp of the mean loss of every token that follows another, or BOS",
    "whole_windows": "exp of the mean loss in consecutive windows, without special tokens",
}


def perplexity(
    text: PerplexityText, inference: InferenceRunner, args: TaskArgument, fallbacks: list[str]
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Returns the task's summary for the report, and each window's loss."""
    length = args.ppl_length or min(_DEFAULT_LENGTH, inference.engine.positions)
    (tokens,) = encode_texts(inference.tokenizer, [text.text])
    if len(tokens) < 2:
        raise InputError(f"{text.source} has fewer than two tokens. Give a longer text.")
    start_tokens, protocol = _start_tokens(inference), {}
    if args.ppl_protocol == "every_token":
        length = min(length, len(start_tokens + tokens))
        windows = _every_token(tokens, start_tokens, length)
        protocol["token_fingerprint"] = digest(str(start_tokens + tokens))  # differs by tokenizer
    else:
        length = min(length, len(tokens))
        starts = range(0, len(tokens) - length + 1, length)
        windows = [ScoringRequest([tokens[n]], [tokens[n + 1 : n + length]]) for n in starts]
        if start_tokens:
            fallbacks.append("ppl: whole_windows gives no window the BOS that this model expects.")
    if length < (args.ppl_length or 0):
        fallbacks.append(
            f"ppl: the text has {length:,} tokens, so that is its one window's length."
        )
    windows = windows[: args.limit]
    with inference.progress("ppl", len(windows)):
        totals = [-total for (total,) in inference.score(windows)]
    sizes = [len(window.continuations[0]) for window in windows]
    # A first token that is read but not scored does not count as left over.
    is_whole = args.ppl_protocol == "whole_windows"
    reached = len(windows) * length if is_whole else sum(sizes) + (0 if start_tokens else 1)
    summary = {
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
    return summary, [
        {"task": "ppl", "number": number, "loss": total / size, "tokens": size}
        for number, (total, size) in enumerate(zip(totals, sizes, strict=True), 1)
    ]


def _every_token(tokens: Tokens, start_tokens: Tokens, length: int) -> list[ScoringRequest]:
    """Each window starts with BOS or, for a model without one, with the last window's end."""
    stride = max(length - (len(start_tokens) or 1), 1)
    starts = range(0 if start_tokens else 1, len(tokens), stride)
    return [
        ScoringRequest(start_tokens or [tokens[n - 1]], [tokens[n : n + stride]]) for n in starts
    ]


def _start_tokens(inference: InferenceRunner) -> Tokens:
    """Gemma needs its BOS, even where its tokenizer leaves that to the chat template."""
    start_tokens = Encoder(inference.tokenizer, DataArgument()).start_tokens
    bos = inference.tokenizer.bos_token_id
    is_gemma = inference.engine.runner.config.model_type.startswith("gemma")
    return [bos] if is_gemma and not start_tokens and bos is not None else start_tokens
