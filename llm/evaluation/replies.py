"""Generates each example's last reply, and compares it with the data's own."""

import json
from collections.abc import Callable

import numpy as np

from llm.arguments import GenerateArgument
from llm.data import Examples, text_windows
from llm.data.chat.encoder import Tokens
from llm.data.chat.templates import ChatTemplate
from llm.errors import InputError
from llm.evaluation.inference_runner import InferenceRunner
from llm.evaluation.rouge_bleu import rouge_and_bleu
from llm.inference.decoding import decode

GENERATED_FILE = "generated_output.json"


def score_replies(
    inference: InferenceRunner,
    examples: Examples,
    sampling: GenerateArgument,
    note: Callable[[str], None],
) -> tuple[dict[str, float], str]:
    """ROUGE and BLEU, and the lines of `generated_output.json`."""
    pairs = prompts_and_references(examples)
    if skipped := len(examples) - len(pairs):
        note(f"{skipped:,} examples have no prompt, so ROUGE and BLEU leave them out.")
    max_new_tokens, positions = sampling.max_new_tokens, inference.engine.positions
    size, is_limit = examples.args.max_length, examples.args.is_set("max_length")
    limits = [
        max_new_tokens or (size - len(prompt) if is_limit else max(size, len(reply)))
        for prompt, reply in pairs
    ]
    requests = [
        (prompt, max(min(limit, positions - len(prompt)), 1))
        for (prompt, _), limit in zip(pairs, limits, strict=True)
    ]
    with inference.progress("generating", len(requests)):
        outputs = [text for text, _ in inference.generate(requests, sampling)]
    references = [decode(inference.tokenizer, reply) for _, reply in pairs]
    # Text that the template starts every reply with, such as empty reasoning, would raise scores.
    tokenizer = inference.tokenizer
    frame = ChatTemplate(tokenizer).reply_frame().before if tokenizer.chat_template else ""
    texts = [
        (output.removeprefix(frame), reference.removeprefix(frame))
        for output, reference in zip(outputs, references, strict=True)
    ]
    lines = (json.dumps({"output": a, "tgt": b}, ensure_ascii=False) + "\n" for a, b in texts)
    return rouge_and_bleu(texts), "".join(lines)


def prompts_and_references(examples: Examples) -> list[tuple[Tokens, Tokens]]:
    """Splits each example before its last run of supervised tokens. Skips plain text."""
    found, has_text = [], bool({"text", text_windows.SHAPE} & examples.account.shapes.keys())
    for example in map(examples.example, range(len(examples))):
        edges = np.flatnonzero(np.diff(example.supervised, append=False)) + 1
        start, end = edges[-2:]
        if start > 1 or not has_text:
            found.append((example.tokens[:start].tolist(), example.tokens[start:end].tolist()))
    if not found:
        raise InputError("eval_with_do_generation needs prompts with replies, not plain text.")
    return found
