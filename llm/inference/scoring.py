"""The log-probability of each of a prompt's continuations."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from llm.data.batching.layout import SharedPrefix
from llm.data.chat.encoder import Tokens
from llm.inference.engine import Engine, NotFiniteError, TokenIds


@dataclass(frozen=True)
class ScoringRequest:
    prompt: Tokens
    continuations: list[Tokens]

    @property
    def length(self) -> int:
        return len(self.prompt) + max(map(len, self.continuations))


@dataclass
class _Reading:
    """Tokens for the model to read, and the continuations that its outputs score."""

    number: int
    row: TokenIds
    choices: list[int]


def score_continuations(
    engine: Engine, asked: Sequence[ScoringRequest], on_done: Callable[[int, list[float]], None]
) -> None:
    """What all prompts start with is computed once, and each prompt once for all its choices."""
    order = sorted(range(len(asked)), key=lambda number: asked[number].length)
    rope_stable_length = [
        number for number in order if asked[number].length - 1 <= engine.rope_stable_length
    ]
    scores: dict[int, dict[int, float]] = {number: {} for number in order}

    def run(readings: list[_Reading], stem: SharedPrefix | None) -> None:
        for (number, choice), total in _totals(engine, asked, readings, stem).items():
            found = scores[number]
            found[choice] = total
            if len(found) == len(asked[number].continuations):
                engine.usage.prompt_tokens += asked[number].length
                on_done(number, [found[index] for index in range(len(found))])

    with engine.running():
        if rope_stable_length:
            stem = engine.prefill_shared_prefix(
                [engine.row(asked[number].prompt)[:-1] for number in rope_stable_length]
            )
            for readings in _passes(
                engine, asked, rope_stable_length[::-1], stem.length if stem else 0
            ):
                run(readings, stem)
        for number in order[len(rope_stable_length) :]:
            for reading in _readings(engine, asked, number):
                run([reading], None)
                engine.reset_rope_scaling()


def _readings(engine: Engine, asked: Sequence[ScoringRequest], number: int) -> list[_Reading]:
    """A last token is never read, so choices of one token each have one reading for all."""
    readings: dict[tuple[int, ...], _Reading] = {}
    for choice, tokens in enumerate(asked[number].continuations):
        row = engine.row(asked[number].prompt + tokens)[:-1]
        readings.setdefault(tuple(tokens[:-1]), _Reading(number, row, [])).choices.append(choice)
    return list(readings.values())


def _passes(
    engine: Engine, asked: Sequence[ScoringRequest], numbers: list[int], skipped: int
) -> Iterator[list[_Reading]]:
    taken: list[_Reading] = []
    questions = tokens = 0
    for number in numbers:
        readings = _readings(engine, asked, number)
        size = sum(len(reading.row) - skipped for reading in readings)
        if taken and (questions == engine.batch_size or tokens + size > engine.max_batch_tokens):
            yield taken
            taken, questions, tokens = [], 0, 0
        taken, questions, tokens = taken + readings, questions + 1, tokens + size
    yield taken


def _totals(
    engine: Engine,
    asked: Sequence[ScoringRequest],
    readings: list[_Reading],
    stem: SharedPrefix | None,
) -> dict[tuple[int, int], float]:
    batch, places = engine.build_batch([reading.row for reading in readings], stem)
    scored = {
        (reading.number, choice): (place[-len(tokens) :], tokens)
        for reading, place in zip(readings, places, strict=True)
        for choice in reading.choices
        for tokens in [asked[reading.number].continuations[choice]]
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
