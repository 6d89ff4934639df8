"""Scoring: the log-probability of each continuation of a prompt, as for multiple choice."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from llm.data.batching.layout import SharedPrefix
from llm.data.chat.encoder import Tokens
from llm.inference.executor import Executor, NotFiniteError
from llm.inference.requests import AdapterNames, TokenIds


@dataclass(frozen=True)
class ScoringRequest:
    prompt: Tokens
    continuations: list[Tokens]

    @property
    def length(self) -> int:
        return len(self.prompt) + max(map(len, self.continuations))


@dataclass
class _Sequence:
    """One input to the model: a request's prompt, and a continuation without its last token."""

    number: int
    tokens: TokenIds
    # The continuations that differ only in their last token, and so share this input.
    choices: list[int]


def score_continuations(
    engine: Executor,
    requests: Sequence[ScoringRequest],
    on_done: Callable[[int, list[float]], None],
    adapters: AdapterNames | None = None,
) -> None:
    """Calls `on_done(index, log_probabilities)` for each request, in any order.

    The prefix that all prompts share is prefilled once, and each prompt once for all its
    continuations.
    """
    order = sorted(range(len(requests)), key=lambda number: requests[number].length)
    # A request that is long enough to rescale RoPE would change its whole batch, so it runs alone.
    batched = [n for n in order if requests[n].length - 1 <= engine.rope_stable_length]
    scores: dict[int, dict[int, float]] = {number: {} for number in order}

    def run(sequences: list[_Sequence], prefix: SharedPrefix | None) -> None:
        for (number, choice), total in _log_probs(engine, requests, sequences, prefix).items():
            found = scores[number]
            found[choice] = total
            if len(found) == len(requests[number].continuations):
                engine.usage.prompt_tokens += requests[number].length
                on_done(number, [found[index] for index in range(len(found))])

    with engine.scoring(adapters):
        if batched:
            prompts = [engine.token_ids(requests[number].prompt)[:-1] for number in batched]
            prefix = engine.prefill_shared_prefix(prompts)
            for batch in _batches(engine, requests, batched[::-1], prefix.length if prefix else 0):
                run(batch, prefix)
        for number in order[len(batched) :]:
            for sequence in _sequences(engine, requests, number):
                run([sequence], None)
                engine.reset_rope_scaling()


def _sequences(
    engine: Executor, requests: Sequence[ScoringRequest], number: int
) -> list[_Sequence]:
    """The model never reads a last token, so one-token continuations all share one input."""
    sequences: dict[tuple[int, ...], _Sequence] = {}
    for choice, tokens in enumerate(requests[number].continuations):
        row = engine.token_ids(requests[number].prompt + tokens)[:-1]
        sequences.setdefault(tuple(tokens[:-1]), _Sequence(number, row, [])).choices.append(choice)
    return list(sequences.values())


def _batches(
    engine: Executor, requests: Sequence[ScoringRequest], numbers: list[int], prefix_length: int
) -> Iterator[list[_Sequence]]:
    batch: list[_Sequence] = []
    num_requests = tokens = 0
    for number in numbers:
        sequences = _sequences(engine, requests, number)
        size = sum(len(sequence.tokens) - prefix_length for sequence in sequences)
        if batch and (num_requests == engine.batch_size or tokens + size > engine.max_batch_tokens):
            yield batch
            batch, num_requests, tokens = [], 0, 0
        batch, num_requests, tokens = batch + sequences, num_requests + 1, tokens + size
    yield batch


def _log_probs(
    engine: Executor,
    requests: Sequence[ScoringRequest],
    sequences: list[_Sequence],
    shared_prefix: SharedPrefix | None,
) -> dict[tuple[int, int], float]:
    """One forward pass. Maps (request, continuation) to the sum of its tokens' log-probability."""
    batch, indices = engine.build_batch([sequence.tokens for sequence in sequences], shared_prefix)
    scored = {
        (sequence.number, choice): (positions[-len(tokens) :], tokens)
        for sequence, positions in zip(sequences, indices, strict=True)
        for choice in sequence.choices
        for tokens in [requests[sequence.number].continuations[choice]]
    }
    logit_indices, targets = map(np.concatenate, zip(*scored.values(), strict=True))
    distinct, owners = map(torch.from_numpy, np.unique(logit_indices, return_inverse=True))
    batch.logit_indices, wanted = distinct, torch.from_numpy(targets).long()
    head, found = engine.runner.head(), torch.empty(len(wanted), dtype=torch.float64)
    for features, rows in head.chunks(engine.features(batch), torch.arange(len(distinct))):
        logs = head.logits(features).float().log_softmax(-1)
        here = (owners >= rows[0]) & (owners <= rows[-1])
        found[here] = logs[owners[here] - rows[0], wanted[here]].cpu().double()
    totals = [part.sum().item() for part in found.split([len(t) for _, t in scored.values()])]
    if any(map(math.isnan, totals)):
        raise NotFiniteError
    return dict(zip(scored, totals, strict=True))
