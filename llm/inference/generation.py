"""Generates replies in a batch that is refilled as its rows finish."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from llm.inference.decoding import Reply, Request, Sampler
from llm.inference.engine import Engine
from llm.inference.kv_cache import KVCache

OnDone = Callable[[int, Reply], None]

logger = logging.getLogger(__name__)

_UNSTEADY = (
    "Rows long enough to change the model's rotary scaling go through its own `generate`: the same "
    "result, more slowly."
)


def generate(
    engine: Engine,
    decoding: Sampler,
    drafts: Sequence[Request],
    on_done: OnDone,
    keep: bool = False,
) -> None:
    """Replies come in any order. With `keep`, a lone prompt's keys stay for the next call."""

    def advance(some: Sequence[Request], logits: Tensor) -> None:
        decoding.advance(some, logits)
        for draft in some:
            if draft.reply:
                engine.usage.prompt_tokens += len(draft.prompt)
                engine.usage.generated_tokens += len(draft.tokens)
                on_done(draft.number, draft.reply)

    # Longest first: neighbours waste little attention, and any lack of memory shows at once.
    drafts = sorted(drafts, key=lambda draft: -len(draft.prompt))
    fast, rest = list[Request](), list[Request]()
    for draft in drafts:
        (fast if engine.runner.flat and _is_steady(engine, draft) else rest).append(draft)
    if rest and engine.runner.flat and _UNSTEADY not in engine.runner.fallbacks:
        logger.warning(_UNSTEADY)
        engine.runner.fallbacks.append(_UNSTEADY)
    if fast:
        with engine.running():
            _in_slots(engine, deque(fast), advance, keep)
    if rest:
        for batch in _stock_batches(engine, rest):
            with engine.running(stock=True):
                _by_the_model(engine, batch, advance)
            with engine.running():
                engine.reset_rope_scaling()


def _is_steady(engine: Engine, draft: Request) -> bool:
    return len(draft.prompt) + draft.room - 1 <= engine.rope_stable_length


def _in_slots(
    engine: Engine, waiting: deque[Request], advance: Callable[..., None], keep: bool
) -> None:
    stem = engine.prefill_shared_prefix([draft.prompt[:-1] for draft in waiting], keep)
    shared, head = stem.length if stem else 0, engine.runner.head()
    slots = KVCache(min(engine.batch_size, len(waiting)), stem, engine.runner.prefix + shared)
    running: list[Request] = []
    while waiting or running:
        arriving, room = list[Request](), engine.max_batch_tokens
        while waiting and len(running) + len(arriving) < slots.count:
            if (room := room - (len(waiting[0].prompt) - shared)) < 0 and arriving:
                break
            arriving.append(waiting.popleft())
        batch, places = engine.build_batch([draft.prompt for draft in arriving], stem)
        latest = torch.tensor([[d.tokens[-1] for d in running], slots.lengths], dtype=torch.int64)
        batch.input_ids = torch.cat([latest[:1], batch.input_ids], 1)
        batch.position_ids = torch.cat([latest[1:], batch.position_ids], 1)
        ends = [len(running) + int(place[-1]) for place in places]
        batch.logit_indices = torch.tensor([*range(len(running)), *ends])
        slots.begin(places)
        running += arriving
        advance(running, head.logits(engine.features(batch, slots=slots.attend)))
        unfinished = [slot for slot, draft in enumerate(running) if not draft.reply]
        running = [running[slot] for slot in slots.keep(unfinished)]


def _stock_batches(engine: Engine, drafts: list[Request]) -> Iterator[list[Request]]:
    """Padding would move a row away from a learned prefix, or past the model's last position."""
    limit = 0 if engine.runner.prefix else min(engine.positions, engine.rope_stable_length)
    batch: list[Request] = []
    for draft in drafts:
        if batch:
            length = len(batch[0].prompt) + max(each.room for each in (*batch, draft))
            if len(batch) == engine.batch_size or length > limit:
                yield batch
                batch = []
        batch.append(draft)
    yield batch


def _by_the_model(engine: Engine, drafts: list[Request], advance: Callable[..., None]) -> None:
    """The model's own `generate` keeps the cache, and is handed each token that we choose."""

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        engine.heartbeat()
        engine.usage.computed_tokens += len(drafts) if drafts[0].tokens else tokens.numel()
        if live := [row for row, draft in enumerate(drafts) if not draft.reply]:
            advance([drafts[row] for row in live], logits[live])
        forced = torch.full_like(logits, -torch.inf)
        forced[range(len(drafts)), [draft.tokens[-1] for draft in drafts]] = 0
        return forced

    def is_done(so_far: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.tensor([bool(draft.reply) for draft in drafts], device=so_far.device)

    runner, rows = engine.runner, [torch.from_numpy(draft.prompt).long() for draft in drafts]
    tokens, mask = (
        pad_sequence(column, batch_first=True, padding_side="left").to(runner.device)
        for column in (rows, [torch.ones_like(row) for row in rows])
    )
    own = runner.core.generation_config  # its penalties and limits would act before ours
    runner.core.generation_config = GenerationConfig(pad_token_id=0, use_cache=True)
    try:
        runner.model.generate(
            input_ids=tokens,
            attention_mask=mask,
            max_new_tokens=max(draft.room for draft in drafts),
            logits_processor=[choose],
            stopping_criteria=[is_done],
        )
    finally:
        runner.core.generation_config = own
