"""Lets a model with a frozen output head learn special tokens that it was never trained on."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from llm.arguments import TrainingArguments
from llm.checkpoint.checkpoints import Checkpoint
from llm.data import Examples
from llm.data.chat.templates import replaced_end, save_replaced_end, stop_tokens
from llm.data.stream import Stream, first_examples
from llm.errors import InputError
from llm.modeling.structure import eos_token_ids
from llm.modeling.tuners.token_rows import TokenRows

# Stored in checkpoints. Those of version 0.1, and their successors, have no value for it.
IDENTITY_KEY = "handling of untrained tokens"
_TOKENS_AT_ONCE = 2**22


@dataclass
class UntrainedTokenFix:
    # The template's end of turn, and the trained token that the model learns to write instead.
    replaced_end: tuple[int, int] | None = None
    # The tokens whose rows were made trainable.
    rows: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_withheld: bool = False

    def identity(self) -> dict[str, Any]:
        value = {"end": self.replaced_end, "rows": self.rows}
        return {IDENTITY_KEY: None if self.is_withheld else value}


def fix_untrained_tokens(
    model: Any,
    tokenizer: Any,
    train: object,
    args: TrainingArguments,
    has_own_optimizer: bool,
    find_start: Callable[[], Checkpoint | None],
) -> UntrainedTokenFix:
    """It may add trainable weights, so call it before the model is cast or parallelized."""
    if tokenizer is None:
        return UntrainedTokenFix()
    token_fix = UntrainedTokenFix(replaced_end(tokenizer))
    names = tokenizer.convert_ids_to_tokens
    trains = any(weight.requires_grad for weight in model.parameters())
    if trains and isinstance(train, Examples | Stream):
        rows = TokenRows(model)
        end, unlearned = _diagnose(rows, tokenizer, train, token_fix.replaced_end)
        if (unlearned or end != token_fix.replaced_end) and _resumes_without_fix(find_start):
            note = (
                "This run resumes as an earlier version began it, so the model may never learn to "
                f"write {', '.join(names([*unlearned, *(end or ())[:1]]))}. A new run would."
            )
            return UntrainedTokenFix(token_fix.replaced_end, notes=[note], is_withheld=True)
        if unlearned:
            _check_trainable(rows, names(unlearned), args, has_own_optimizer)
            rows.train(unlearned)
        token_fix.replaced_end, token_fix.rows = end, unlearned
        save_replaced_end(tokenizer, end)
    if token_fix.replaced_end:
        written, learned = names(list(token_fix.replaced_end))
        token_fix.notes.append(
            f"The base model never learned to write {written}, so replies are trained and scored "
            f"to end with {learned}. Both are saved as stop tokens."
        )
    if token_fix.rows:
        token_fix.notes.append(
            f"The base model never learned to write {', '.join(names(token_fix.rows))}, so their "
            "output rows are trained too."
        )
    return token_fix


def _diagnose(
    rows: TokenRows, tokenizer: Any, train: Examples | Stream, end: tuple[int, int] | None
) -> tuple[tuple[int, int] | None, list[int]]:
    """The replacement for the end of turn, if any, and the tokens that need their rows trained."""
    added = rows.frozen(sorted(tokenizer.added_tokens_decoder))
    if not (supervised := _supervised(first_examples(train), added)):
        return end, []
    stops = stop_tokens(tokenizer) + eos_token_ids(rows.core.generation_config)
    untrained = rows.untrained(sorted({*supervised, *stops}))
    trained_stops = [token for token in stops[1:] if token not in untrained]
    unlearned = [token for token in supervised if token in untrained]
    if not end and trained_stops and stops[0] in unlearned:
        end = stops[0], trained_stops[0]
    return end, [token for token in unlearned if not end or token != end[0]]


def _supervised(examples: Examples, tokens: list[int]) -> list[int]:
    """Which of these tokens are a target in some example."""
    found: set[int] = set()
    for block in (part.block for part in examples.parts if tokens):
        for start in range(0, len(block.tokens), _TOKENS_AT_ONCE):
            span = slice(start, start + _TOKENS_AT_ONCE)
            counts = np.bincount(block.tokens[span][block.supervised[span]])
            found.update(np.flatnonzero(counts).tolist())
    return [token for token in tokens if token in found]


def _resumes_without_fix(find_start: Callable[[], Checkpoint | None]) -> bool:
    with suppress(InputError):  # `train` reports it
        start = find_start()
        return start is not None and not start.manifest["identity"].get(IDENTITY_KEY)
    return False


def _check_trainable(
    rows: TokenRows, tokens: list[str], args: TrainingArguments, has_own_optimizer: bool
) -> None:
    obstacle = rows.why_not_trainable()
    if has_own_optimizer:
        obstacle = obstacle or "Your optimizer lacks those rows. Name them in new_special_tokens"
    if rows.model is not rows.core and args.parallel_dims.tensor * args.parallel_dims.pipeline > 1:
        obstacle = obstacle or "Tensor and pipeline parallelism cannot train them. Use sharding"
    if obstacle:
        raise InputError(
            f"The data teaches {', '.join(tokens):.200}, whose output rows the model never "
            f"trained. {obstacle}, or start from an instruct model."
        )
