"""Perplexity over consecutive windows of a text, as quantization papers measure it."""

from typing import Any

from llm.arguments import TaskArgument
from llm.data.long_texts import encode_texts
from llm.errors import InputError
from llm.evaluation.answers import Answers
from llm.evaluation.heldout import perplexity_of
from llm.evaluation.loading import Text, digest
from llm.inference.scoring import Choices

_USUAL_LENGTH = 2048


def perplexity(
    text: Text, answers: Answers, args: TaskArgument, fallbacks: list[str]
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The task's part of a report, and each window's loss."""
    length = args.ppl_length or min(_USUAL_LENGTH, answers.engine.positions)
    (tokens,) = encode_texts(answers.tokenizer, [text.text])
    if (length := min(length, len(tokens))) < 2:
        raise InputError(f"{text.source} has fewer than two tokens. Give a longer text.")
    if length < (args.ppl_length or 0):
        fallbacks.append(
            f"ppl: the text has {length:,} tokens, so that is its one window's length."
        )
    if answers.engine.runner.config.model_type.startswith("gemma"):
        fallbacks.append("ppl: windows have no BOS token, which makes Gemma's far too high.")
    starts = range(0, len(tokens) - length + 1, length)[: args.limit]
    with answers.counting("ppl", len(starts)):
        scores = answers.scores(
            [Choices([tokens[n]], [tokens[n + 1 : n + length]]) for n in starts]
        )
    losses = [-total / (length - 1) for (total,) in scores]
    loss = sum(losses) / len(losses)
    part = {
        "source": text.source,
        "protocol": {
            "split": text.split,
            "data_fingerprint": digest(text.text),
            "window": length,
            "limit": args.limit,
            "scoring": "exp of the mean loss in consecutive windows, without special tokens",
        },
        "counts": {"windows": len(starts), "tokens_left_over": len(tokens) - len(starts) * length},
        "scores": {"perplexity": perplexity_of(loss)},
    }
    return part, [{"task": "ppl", "number": n, "loss": each} for n, each in enumerate(losses, 1)]
