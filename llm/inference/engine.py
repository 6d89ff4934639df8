"""Forward passes without gradients, which keep the keys of the prefix that rows have in common."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from llm.data.batching.batches import Batch
from llm.data.batching.layout import SharedPrefix, common_prefix_length
from llm.data.lengths import NO_LIMIT
from llm.errors import InputError, ScullerError
from llm.modeling.precision import Precision
from llm.modeling.runner import Runner
from llm.modeling.structure import max_positions, rope_rescaling_length
from llm.modeling.tuners.prefix_tuning import prefix_length

TokenIds = NDArray[np.int32]
TokenIndices = list[NDArray[np.int64]]

OUT_OF_MEMORY_ADVICE = "Lower batch_size, or set dtype, weight_quantize_algo or device_map"
# A stem costs a pass of its own, and a copy of its keys for each row.
_LEAST_STEM, _LEAST_SAVED_BY_STEM = 8, 64
# Of several rows in one pass. Stock code makes logits for every place, so it gets fewer.
_MOST_TOKENS, _MOST_STOCK_TOKENS = 8192, 2048


def context_length(model: Any) -> int:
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
    """The kept keys belong to the weights as they are now, so training needs a new engine."""

    def __init__(self, runner: Runner, batch_size: int) -> None:
        self.runner, self.batch_size, self.usage = runner, batch_size, Usage()
        self.positions = context_length(runner.model)
        # A longer row changes the rotary embedding of its whole batch, so it must run alone.
        self.rope_stable_length = (rope_rescaling_length(runner.config) or NO_LIMIT) - runner.prefix
        self.max_batch_tokens = _MOST_TOKENS if runner.family else _MOST_STOCK_TOKENS
        # Called before each pass. It may raise, to give the work up.
        self.heartbeat: Callable[[], None] = lambda: None
        self._stem_tokens: TokenIds = np.empty(0, np.int32)
        self._stem_states: dict[nn.Module, tuple[Tensor, Tensor]] = {}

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
        """With `stock`, the model keeps its own attention, and so can take its own cache."""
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

    def row(self, tokens: Sequence[int]) -> TokenIds:
        if (largest := max(tokens)) >= (size := self.runner.config.vocab_size):
            raise InputError(
                f"The tokenizer gives token {largest}, and the model has only {size}. Use the "
                "model's own tokenizer."
            )
        return np.array(tokens, np.int32)

    def prefill_shared_prefix(
        self, heads: Sequence[TokenIds], keep: bool = False
    ) -> SharedPrefix | None:
        """The keys of what all of these start with. Only what the last stem lacks is computed.

        With `keep`, that is done even for one row, since a later one will go on from it.
        """
        if not self.runner.flat:
            return None
        common = heads[0][: min(common_prefix_length(heads[0], head) for head in heads)]
        if self.runner.prefix and not self._stem_states:
            self._extend(np.zeros(1, np.int32), 0)  # any pass gives the learned prefix's keys
        known = common_prefix_length(common, self._stem_tokens)
        missing = len(common) - known
        is_worth = len(common) >= _LEAST_STEM and missing * (len(heads) - 1) >= _LEAST_SAVED_BY_STEM
        if missing and (keep or is_worth):
            self._extend(common, known)
            known = len(common)
        return self._stem(known if known >= _LEAST_STEM else 0)

    def build_batch(
        self, rows: Sequence[TokenIds], stem: SharedPrefix | None
    ) -> tuple[Batch, TokenIndices]:
        """The rows' tokens after the stem, and where each row's lie. Nothing is predicted yet."""
        runner = self.runner
        return Batch.from_rows(rows, runner.flat, runner.prefix, share=True, shared_prefix=stem)

    def features(self, batch: Batch, **extra: Any) -> Tensor:
        self.heartbeat()
        self.usage.computed_tokens += batch.input_ids.numel()
        return self.runner.forward(batch.to(self.runner.device), **extra)[0]

    def reset_rope_scaling(self) -> None:
        """Dynamic scaling keeps the stretch of a long row, until the model sees a short one."""
        if self.rope_stable_length < self.positions:
            self.features(self.build_batch([np.zeros(1, np.int32)], None)[0])

    def _stem(self, length: int) -> SharedPrefix | None:
        end = self.runner.prefix + length
        states = {module: (k[:end], v[:end]) for module, (k, v) in self._stem_states.items()}
        return SharedPrefix(length, states) if end and states else None

    def _extend(self, tokens: TokenIds, known: int) -> None:
        stem, new = self._stem(known), dict[nn.Module, Any]()
        self.features(self.build_batch([tokens], stem)[0], keep_states=new.__setitem__)
        for module, old in stem.states.items() if stem else ():
            new[module] = tuple(map(torch.cat, zip(old, new[module], strict=True)))
        self._stem_tokens, self._stem_states = tokens, new
