"""Forward passes for inference, with prefix caching: a prefix that prompts share runs once."""

import functools
import math
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llm.data.batching.batches import Batch
from llm.data.batching.layout import SharedPrefix, common_prefix_length
from llm.data.lengths import NO_LIMIT
from llm.errors import InputError, ScullerError
from llm.modeling.forward_context import LayerState
from llm.modeling.precision import Precision
from llm.modeling.probes import ignores_left_padding
from llm.modeling.runner import Runner
from llm.modeling.structure import max_positions, rope_rescaling_length
from llm.modeling.tuners.prefix_tuning import prefix_length

TokenIds = NDArray[np.int32]
TokenIndices = list[NDArray[np.int64]]

OUT_OF_MEMORY_ADVICE = "Lower batch_size, or set dtype, weight_quantize_algo or device_map"
# A shared prefix costs a forward pass of its own, and a copy of its KV cache for each request.
_MIN_PREFIX_TOKENS, _MIN_TOKENS_SAVED = 8, 64
# The tokens in one forward pass. Stock code computes logits for every position, so it gets fewer.
_MAX_BATCH_TOKENS, _MAX_STOCK_BATCH_TOKENS = 8192, 2048


def context_length(model: Any) -> int:
    """The most tokens in a prompt and its reply together."""
    return (max_positions(model.config) or NO_LIMIT) - prefix_length(model)


class NotFiniteError(ScullerError):
    def __init__(self) -> None:
        super().__init__(
            "The model's output is not a number. If it runs in float16, use bfloat16 or float32; "
            "otherwise its weights are damaged."
        )


@dataclass
class Usage:
    """The work so far. A prompt counts in full, however much of it was shared."""

    prompt_tokens: int = 0
    generated_tokens: int = 0
    computed_tokens: int = 0
    seconds: float = 0.0

    def summary(self) -> dict[str, float]:
        seconds = self.seconds or math.nan
        return vars(self) | {
            "tokens_per_second": (self.prompt_tokens + self.generated_tokens) / seconds,
            "generated_tokens_per_second": self.generated_tokens / seconds,
        }


class Engine:
    """Runs batches through a model, for `generation.py` and `scoring.py`.

    It keeps the KV cache of the last shared prefix, so build a new one after the weights change.
    """

    def __init__(self, runner: Runner, batch_size: int) -> None:
        self.runner, self.batch_size, self.usage = runner, batch_size, Usage()
        self.positions = context_length(runner.model)
        # A longer sequence rescales RoPE for its whole batch, so it must run alone.
        self.rope_stable_length = (rope_rescaling_length(runner.config) or NO_LIMIT) - runner.prefix
        self.max_batch_tokens = _MAX_BATCH_TOKENS if runner.family else _MAX_STOCK_BATCH_TOKENS
        # Called before each pass. It may raise an error to stop the work.
        self.heartbeat: Callable[[], None] = lambda: None
        self._cached_tokens: TokenIds = np.empty(0, np.int32)
        self._cached_states: dict[Hashable, LayerState] = {}

    @classmethod
    def of(cls, model: Any, batch_size: int, fast: bool = True) -> Self:
        """Computes in the narrowest dtype that the model's weights have."""
        if type(batch_size) is not int or batch_size < 1:
            raise InputError(f"batch_size = {batch_size!r}: must be at least 1.")
        dtypes = {weight.dtype for weight in model.parameters() if weight.is_floating_point()}
        dtype = min(dtypes, key=lambda each: each.itemsize)
        return cls(Runner(model, Precision(dtype, dtype, dtype), fast), batch_size)

    @contextmanager
    def running(self, stock: bool = False) -> Iterator[None]:
        """Puts the model in inference mode, and times the work.

        With `stock`, the model keeps its own attention, and so can use its own KV cache.
        """
        runner, start = self.runner, time.perf_counter()
        was_training = runner.model.training
        runner.model.eval()
        fast_path = nullcontext() if stock and runner.flat else runner.active()
        try:
            with torch.no_grad(), fast_path, runner.precision.autocast(runner.device):
                yield
        finally:
            runner.model.train(was_training)
            self.usage.seconds += time.perf_counter() - start

    @functools.cached_property
    def allows_padding(self) -> bool:
        """Whether prompts of different lengths can share a batch in the model's own `generate`."""
        if self.runner.family or self.runner.prefix or self.batch_size == 1:
            return True
        with self.running(stock=True):
            return ignores_left_padding(self.runner.model)

    def token_ids(self, tokens: Sequence[int]) -> TokenIds:
        """The tokens as an array, after checking that the model has them."""
        if (largest := max(tokens)) >= (size := self.runner.config.vocab_size):
            raise InputError(
                f"The tokenizer gives token {largest}, and the model has only {size}. Use the "
                "model's own tokenizer."
            )
        return np.array(tokens, np.int32)

    def prefill_shared_prefix(
        self, prompts: Sequence[TokenIds], always: bool = False
    ) -> SharedPrefix | None:
        """Returns the KV cache of the tokens that all prompts start with, if sharing pays off.

        Only the tokens that the previous prefix lacks are computed. With `always`, even a single
        prompt is cached, because a chat's next turn continues it.
        """
        if not self.runner.flat:
            return None
        common = prompts[0][: min(common_prefix_length(prompts[0], prompt) for prompt in prompts)]
        if self.runner.prefix and not self._cached_states:
            self._prefill(np.zeros(1, np.int32), 0)  # any pass gives the learned prefix's keys
        cached = common_prefix_length(common, self._cached_tokens)
        if self.runner.is_recurrent and cached < len(self._cached_tokens):
            cached = 0  # a recurrent state cannot be cut back to an earlier token
        missing = len(common) - cached
        pays_off = (
            len(common) >= _MIN_PREFIX_TOKENS and missing * (len(prompts) - 1) >= _MIN_TOKENS_SAVED
        )
        if missing and (always or pays_off):
            self._prefill(common, cached)
            cached = len(common)
        return self._cached_prefix(cached if cached >= _MIN_PREFIX_TOKENS else 0)

    def build_batch(
        self, rows: Sequence[TokenIds], shared_prefix: SharedPrefix | None
    ) -> tuple[Batch, TokenIndices]:
        """Returns a batch of the rows' tokens after the prefix, and each row's indices in it.

        The caller sets `logit_indices` to the positions whose logits it needs.
        """
        runner = self.runner
        return Batch.from_rows(
            rows, runner.flat, runner.prefix, share=True, shared_prefix=shared_prefix
        )

    def features(self, batch: Batch, **extra: Any) -> Tensor:
        """One forward pass. Returns the LM head's input at `logit_indices`: [indices, width]."""
        self.heartbeat()
        self.usage.computed_tokens += batch.input_ids.numel()
        return self.runner.forward(batch.to(self.runner.device), **extra)[0]

    def reset_rope_scaling(self) -> None:
        """Dynamic RoPE stays stretched after a long sequence, until the model sees a short one."""
        if self.rope_stable_length < self.positions:
            self.features(self.build_batch([np.zeros(1, np.int32)], None)[0])

    def _cached_prefix(self, length: int) -> SharedPrefix | None:
        end = self.runner.prefix + length
        states = self._cached_states
        if length < len(self._cached_tokens):
            states = {key: tuple(x[:end] for x in state) for key, state in states.items()}
        return SharedPrefix(length, states) if end and states else None

    def _prefill(self, tokens: TokenIds, cached: int) -> None:
        shared_prefix, new = self._cached_prefix(cached), dict[Hashable, LayerState]()
        self.features(self.build_batch([tokens], shared_prefix)[0], keep_states=new.__setitem__)
        self._cached_tokens, self._cached_states = tokens, new
