"""Computes the logits of the chunks that the scheduler chose, and prompts' log-probabilities."""

from collections.abc import Sequence

import torch
from torch import Tensor

from llm.inference.cached_pass import CachedPass
from llm.inference.executor import Executor
from llm.inference.kv_cache import KVCache
from llm.inference.requests import AdapterNames, Chunk, Request
from llm.inference.sampling import token_logprobs


def run_chunks(
    executor: Executor, cache: KVCache, chunks: Sequence[Chunk]
) -> tuple[list[Request], list[Tensor]]:
    """Returns the requests that are ready for their next token, and their logits in parts."""
    passes: dict[AdapterNames, list[Chunk]] = {}
    for chunk in chunks:
        key = () if executor.mixes_adapters else chunk.request.adapters
        passes.setdefault(key, []).append(chunk)
    requests, logits = list[Request](), list[Tensor]()
    for own_chunks in passes.values():
        run = CachedPass(cache, own_chunks, executor.runner.use_varlen, executor.runner.kernels)
        # The positions in the pass whose logits are needed.
        last_tokens, prompt_tokens, scored = list[int](), list[int](), list[Chunk]()
        for chunk, offset in zip(run.chunks, run.offsets, strict=False):
            if chunk.end == chunk.request.length:
                requests.append(chunk.request)
                last_tokens.append(offset + chunk.length - 1)
            if chunk.request.lacks_prompt_logprobs:
                scored.append(chunk)
                prompt_tokens += range(offset, offset + chunk.length)

        adapters = [chunk.request.adapters for chunk in run.chunks]
        with executor.with_adapters(adapters, [chunk.length for chunk in run.chunks]):
            features = executor.features(run.batch(last_tokens + prompt_tokens), cache=run)
            last, *parts = features.split([len(last_tokens), *(chunk.length for chunk in scored)])
            for chunk, part in zip(scored, parts, strict=True):
                _add_prompt_logprobs(executor, chunk.request, part, chunk.start)
            if last_tokens:
                logits.append(executor.runner.head().logits(last))
        for chunk, states in zip(run.chunks, run.recurrent_states, strict=True):
            chunk.request.recurrent_states = states
    return requests, logits


def score_prompt(executor: Executor, request: Request) -> None:
    """Sets `prompt_logprobs` in a pass of its own, without the KV cache."""
    with executor.scoring(request.adapters):
        batch, (indices,) = executor.build_batch([request.prompt], None)
        batch.logit_indices = torch.from_numpy(indices)
        _add_prompt_logprobs(executor, request, executor.features(batch), 0)


def _add_prompt_logprobs(
    executor: Executor, request: Request, features: Tensor, start: int
) -> None:
    """`features` are those of the prompt's tokens from `start` on."""
    del request.prompt_logprobs[start:]
    targets = torch.from_numpy(request.prompt[start + 1 :][: len(features)])
    head, top = executor.runner.head(), request.params.prompt_logprobs or 0
    for rows, tokens in head.chunks(features[: len(targets)], targets):
        found = token_logprobs(head.logits(rows), tokens.tolist(), [top] * len(tokens))
        request.prompt_logprobs += found
