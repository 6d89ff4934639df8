"""Generation with continuous batching: a finished request's place goes to a waiting one at once."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from llm.inference.decoding import Request, Sampler
from llm.inference.engine import Engine
from llm.inference.kv_cache import KVCache

OnDone = Callable[[int, Any], None]

logger = logging.getLogger(__name__)

_MLA_FALLBACK = (
    "This model generates through its own `generate`, whose KV cache stays compressed under MLA: "
    "the same result, without continuous batching."
)
_ROPE_FALLBACK = (
    "Rows long enough to change the model's rotary scaling go through its own `generate`: the same "
    "result, more slowly."
)


def generate(
    engine: Engine,
    sampler: Sampler,
    requests: Sequence[Request],
    on_done: OnDone,
    keep_prefix: bool = False,
) -> None:
    """Generates every request's reply, and calls `on_done(number, reply)` as each one finishes.

    With `keep_prefix`, even a single prompt's KV cache is kept, for the next turn of a chat.
    """

    def step(batch: Sequence[Request], logits: Tensor) -> None:
        sampler.step(batch, logits)
        for request in batch:
            if request.reply:
                engine.usage.prompt_tokens += len(request.prompt)
                engine.usage.generated_tokens += len(request.tokens)
                on_done(request.number, request.reply)

    # Longest first: similar lengths waste little attention, and a lack of memory shows early.
    requests = sorted(requests, key=lambda request: -len(request.prompt))
    fast = [request for request in requests if _can_use_our_cache(engine, request)]
    stock = [request for request in requests if not _can_use_our_cache(engine, request)]
    fallback = _MLA_FALLBACK if _has_latent_cache(engine) else _ROPE_FALLBACK
    if stock and engine.runner.flat and fallback not in engine.runner.fallbacks:
        logger.warning(fallback)
        engine.runner.fallbacks.append(fallback)
    if fast:
        with engine.running():
            _continuous_batching(engine, deque(fast), step, keep_prefix)
    for batch in _stock_batches(engine, stock):
        with engine.running(stock=True):
            _stock_generate(engine, batch, step)
        with engine.running():
            engine.reset_rope_scaling()


def _has_latent_cache(engine: Engine) -> bool:
    """Our cache would hold MLA's expanded keys and values, which are many times larger."""
    return bool(getattr(engine.runner.config, "kv_lora_rank", None))


def _can_use_our_cache(engine: Engine, request: Request) -> bool:
    return (
        engine.runner.flat
        and not _has_latent_cache(engine)
        and len(request.prompt) + request.max_new_tokens - 1 <= engine.rope_stable_length
    )


def _continuous_batching(
    engine: Engine, waiting: deque[Request], step: Callable[..., None], keep_prefix: bool
) -> None:
    """Each forward pass decodes one token of every running request, and prefills new prompts."""
    prefix = engine.prefill_shared_prefix([each.prompt[:-1] for each in waiting], keep_prefix)
    shared, head = prefix.length if prefix else 0, engine.runner.head()
    cache = KVCache(min(engine.batch_size, len(waiting)), prefix, engine.runner.prefix + shared)
    decoding: list[Request] = []
    while waiting or decoding:
        prefilling, token_budget = list[Request](), engine.max_batch_tokens
        while waiting and len(decoding) + len(prefilling) < cache.num_slots:
            token_budget -= len(waiting[0].prompt) - shared
            if token_budget < 0 and prefilling:
                break
            prefilling.append(waiting.popleft())
        batch, indices = engine.build_batch([each.prompt for each in prefilling], prefix)
        # [2, decoding]: each running request's last token, and its position.
        latest = torch.tensor([[r.tokens[-1] for r in decoding], cache.lengths], dtype=torch.int64)
        batch.input_ids = torch.cat([latest[:1], batch.input_ids], 1)
        batch.position_ids = torch.cat([latest[1:], batch.position_ids], 1)
        ends = [len(decoding) + int(row[-1]) for row in indices]
        batch.logit_indices = torch.tensor([*range(len(decoding)), *ends])
        cache.plan_step(indices)
        decoding += prefilling
        step(decoding, head.logits(engine.features(batch, cache=cache)))
        unfinished = [slot for slot, request in enumerate(decoding) if not request.reply]
        decoding = [decoding[slot] for slot in cache.keep(unfinished)]


def _stock_batches(engine: Engine, requests: list[Request]) -> list[list[Request]]:
    """Groups requests, longest first, into batches that can be padded on the left.

    Padding must not separate a prompt from a learned prefix, or push it past the context length.
    """
    limit = 0 if engine.runner.prefix else min(engine.positions, engine.rope_stable_length)
    has_padding = len({len(request.prompt) for request in requests}) > 1
    can_pad = not has_padding or engine.allows_padding
    batches: list[list[Request]] = []
    for request in requests:
        joined = [*batches[-1], request] if batches else [request]
        length = len(joined[0].prompt) + max(each.max_new_tokens for each in joined)
        fits = length <= limit and (can_pad or len(joined[0].prompt) == len(request.prompt))
        if batches and len(joined) <= engine.batch_size and fits:
            batches[-1] = joined
        else:
            batches.append([request])
    return batches


def _stock_generate(engine: Engine, requests: list[Request], step: Callable[..., None]) -> None:
    """Runs the model's own `generate` for its KV cache, but forces the tokens that we sample."""

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        engine.heartbeat()
        engine.usage.computed_tokens += len(requests) if requests[0].tokens else tokens.numel()
        if live := [row for row, request in enumerate(requests) if not request.reply]:
            step([requests[row] for row in live], logits[live])
        forced = torch.full_like(logits, -torch.inf)
        forced[range(len(requests)), [request.tokens[-1] for request in requests]] = 0
        return forced

    def is_done(so_far: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.tensor([bool(request.reply) for request in requests], device=so_far.device)

    runner, rows = engine.runner, [torch.from_numpy(request.prompt).long() for request in requests]
    tokens, mask = (
        pad_sequence(column, batch_first=True, padding_side="left").to(runner.device)
        for column in (rows, [torch.ones_like(row) for row in rows])
    )
    # The model's own penalties and limits would act before ours.
    plain = GenerationConfig(pad_token_id=0, use_cache=True)
    with patch.object(runner.core, "generation_config", plain):
        runner.model.generate(
            input_ids=tokens,
            attention_mask=mask,
            max_new_tokens=max(request.max_new_tokens for request in requests),
            logits_processor=[choose],
            stopping_criteria=[is_done],
        )
