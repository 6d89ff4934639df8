"""Steps a model's own `generate`, for the requests that our KV cache cannot serve.

`generate` runs its whole loop in one call, and only it knows each family's cache. So it runs in a
thread, which stops at each token's logits until the engine has sampled. The two threads take turns,
and never run at once.
"""

import threading
from collections.abc import Sequence
from queue import SimpleQueue
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from llm.inference.executor import Executor
from llm.inference.requests import Request
from llm.modeling.runner import Runner


def next_stock_batch(executor: Executor, waiting: Sequence[Request], size: int) -> list[Request]:
    """The first waiting request, and those after it that can be padded into one batch with it.

    Padding must not separate a prompt from a learned prefix, or push it past the context length.
    """
    limit = 0 if executor.runner.prefix else min(executor.positions, executor.rope_stable_length)
    batch = [waiting[0]]
    for request in waiting[1:]:
        if len(batch) == size:
            break
        joined = [*batch, request]
        length = max(each.length for each in joined) + max(map(_tokens_left, joined))
        if length <= limit and request.adapters == batch[0].adapters:
            batch = (
                joined if request.length == batch[0].length or executor.allows_padding else batch
            )
    return batch


class StockBatch:
    """One call of `generate`. Requests can leave it at any step, but none can join."""

    def __init__(self, runner: Runner, requests: list[Request]) -> None:
        self._runner, self.adapters = runner, requests[0].adapters
        # The row of each request that has not left.
        self.rows = {request: row for row, request in enumerate(requests)}
        rows = [torch.from_numpy(each.token_range(0, each.length)).long() for each in requests]
        self._tokens, self._mask = (
            pad_sequence(column, batch_first=True, padding_side="left").to(runner.device)
            for column in (rows, [torch.ones_like(row) for row in rows])
        )
        self._max_new_tokens = max(map(_tokens_left, requests))
        self._logits = SimpleQueue[Tensor | BaseException]()
        self._chosen = SimpleQueue[dict[int, int] | None]()
        self._thread: threading.Thread | None = None

    @property
    def next_pass_tokens(self) -> int:
        return len(self._tokens) if self._thread else self._tokens.numel()

    def logits(self) -> Tensor:
        """Runs the next forward pass. Returns [requests, vocabulary], in the order of `rows`."""
        # The model's own penalties and limits would act before ours.
        plain = GenerationConfig(pad_token_id=0, use_cache=True)
        with patch.object(self._runner.core, "generation_config", plain):
            if self._thread:
                self._chosen.put({row: request.tokens[-1] for request, row in self.rows.items()})
            else:
                self._thread = threading.Thread(target=self._generate, daemon=True)
                self._thread.start()
            result = self._logits.get()
        if isinstance(result, BaseException):
            raise result
        return result[list(self.rows.values())]

    def close(self) -> None:
        self._chosen.put(None)
        if self._thread:
            self._thread.join()

    def _generate(self) -> None:
        runner = self._runner
        try:
            with torch.no_grad(), runner.precision.autocast(runner.device):
                runner.model.generate(
                    input_ids=self._tokens,
                    attention_mask=self._mask,
                    max_new_tokens=self._max_new_tokens,
                    logits_processor=[self._take_turn],
                    synced_gpus=False,  # or under FSDP it waits for the other ranks at each token
                )
            raise RuntimeError("The model's `generate` stopped before its replies had ended.")
        except BaseException as error:  # the engine's thread raises it, unless it has closed us
            self._logits.put(error.with_traceback(None) if type(error) is GeneratorExit else error)

    def _take_turn(self, _: Any, logits: Tensor) -> Tensor:
        """Hands the logits over, and forces `generate` to take the tokens that come back."""
        self._logits.put(logits)
        if (chosen := self._chosen.get()) is None:
            raise GeneratorExit
        forced = torch.full_like(logits, -torch.inf)
        forced[range(len(logits)), [chosen.get(row, 0) for row in range(len(logits))]] = 0
        return forced


def _tokens_left(request: Request) -> int:
    return max(request.max_new_tokens - len(request.tokens), 1)
