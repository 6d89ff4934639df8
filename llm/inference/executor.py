"""Runs a model's forward passes for inference, and counts their work."""

import functools
import math
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llm.checks import record_fallback
from llm.data.batching.batches import Batch
from llm.data.batching.layout import SharedPrefix, common_prefix_length
from llm.data.lengths import NO_LIMIT
from llm.errors import InputError, ScullerError
from llm.inference.adapters import Adapters
from llm.inference.linear_kernels import linear_forwards
from llm.inference.requests import AdapterNames, TokenIds
from llm.modeling.forward_context import LayerState
from llm.modeling.fusions.kernel import Forwards
from llm.modeling.fusions.linear import JoinedGateUp, JoinedQkv
from llm.modeling.probes import ignores_left_padding
from llm.modeling.runner import Runner
from llm.modeling.structure import all_modules, max_positions, rope_rescaling_length
from llm.modeling.tuners.prefix_tuning import prefix_length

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


class Executor:
    """All that scoring needs. `Engine` adds generation to it.

    It keeps what it derives from the weights, so call `reset_cache` after they change.
    """

    def __init__(self, runner: Runner, batch_size: int) -> None:
        self.runner, self.batch_size, self.usage = runner, batch_size, Usage()
        self.positions = context_length(runner.model)
        # A longer sequence rescales RoPE for its whole batch, so it must run alone.
        self.rope_stable_length = (rope_rescaling_length(runner.config) or NO_LIMIT) - runner.prefix
        self.max_batch_tokens = _MAX_BATCH_TOKENS if runner.family else _MAX_STOCK_BATCH_TOKENS
        # Called before each pass. It may raise an error to stop the work.
        self.heartbeat: Callable[[], None] = lambda: None
        self._adapters = Adapters(runner)
        self._weights = list(runner.model.parameters())
        self._weights_version = self._current_version()
        self._is_running = False
        # By the `stock` argument of `fast_path`.
        self._forwards: dict[bool, Forwards] = {}
        # The last prefix that scored prompts shared.
        self._cached_adapters: AdapterNames = ()
        self._cached_tokens: TokenIds = np.empty(0, np.int32)
        self._cached_states: dict[Hashable, LayerState] = {}

    def reset_cache(self) -> None:
        """Frees all that was computed from the weights."""
        self._weights_version = self._current_version()
        self._adapters.reset()
        self._forwards = {}
        self._cached_tokens, self._cached_states = self._cached_tokens[:0], {}

    @contextmanager
    def running(self) -> Iterator[None]:
        """Puts the model in evaluation mode. Around a loop of steps, it does so only once."""
        if self._is_running:
            yield
            return
        if self._weights_version != self._current_version():
            self.reset_cache()
        model, kind = self.runner.model, self.runner.device.type
        training = [module for module in all_modules(model) if module.training]
        try:
            self._is_running = True
            for module in training:
                vars(module)["training"] = False
            # This changes no dtype. It makes autocast keep its copies of weights between passes.
            with torch.autocast(
                kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
            ):
                yield
        finally:
            self._is_running = False
            for module in training:
                vars(module)["training"] = True

    @contextmanager
    def computing(self) -> Iterator[None]:
        """The context of forward passes and their logits. It times them."""
        runner, start = self.runner, time.perf_counter()
        seconds = self.usage.seconds
        try:
            with (
                torch.inference_mode(False),  # its tensors could not be written to in a later call
                self.running(),
                torch.no_grad(),
                runner.precision.autocast(runner.device),
            ):
                yield
        finally:
            self.usage.seconds = seconds + time.perf_counter() - start

    @contextmanager
    def fast_path(self, stock: bool = False) -> Iterator[None]:
        """Puts our forward functions on the model.

        With `stock`, the model keeps its own attention, and so can use its own KV cache.
        """
        if not self._forwards:
            on_fallback = functools.partial(record_fallback, self.runner.fallbacks)
            linear = linear_forwards(self.runner, on_fallback)
            self._forwards = {
                True: _with_whole_groups(self.runner.model, linear),
                False: _with_whole_groups(self.runner.model, linear | self._adapters.forwards()),
            }
        forwards = self._forwards[stock]
        with nullcontext() if stock and self.runner.flat else self.runner.active():
            replaced = {m: vars(m)["forward"] for m in forwards if "forward" in vars(m)}
            try:
                for module, forward in forwards.items():
                    vars(module)["forward"] = forward
                yield
            finally:
                for module in forwards:
                    vars(module).pop("forward", None)
                for module, forward in replaced.items():
                    vars(module)["forward"] = forward

    @contextmanager
    def scoring(self, adapters: AdapterNames | None = None) -> Iterator[None]:
        """The context of `features`, with these adapters or else the model's active ones."""
        adapters = self._adapters.active() if adapters is None else adapters
        if adapters != self._cached_adapters:
            self._cached_adapters, self._cached_states = adapters, {}
            self._cached_tokens = self._cached_tokens[:0]
        with self.computing(), self.with_adapters([adapters], [1]):
            yield

    @contextmanager
    def with_adapters(
        self, adapters: Sequence[AdapterNames], lengths: Sequence[int]
    ) -> Iterator[None]:
        """The fast path, with these adapters for runs of so many tokens. One run stands for all."""
        with self.fast_path(), self._adapters.for_tokens(adapters, lengths, self.runner.device):
            yield

    @property
    def mixes_adapters(self) -> bool:
        """Whether the tokens of one pass may have different adapters."""
        return self._adapters.share_a_pass

    @functools.cached_property
    def allows_padding(self) -> bool:
        """Whether prompts of different lengths can share a batch in the model's own `generate`."""
        if self.runner.family or self.runner.prefix or self.batch_size == 1:
            return True
        with self.computing(), self.fast_path(stock=True):
            return ignores_left_padding(self.runner.model)

    def token_ids(self, tokens: Sequence[int]) -> TokenIds:
        """The tokens as an array, after checking that the model has them."""
        size = self.runner.config.vocab_size
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < size:
                raise InputError(
                    f"There is no token {token} among the model's {size}. Use the model's own "
                    "tokenizer."
                )
        return np.array(tokens, np.int32)

    def prefill_shared_prefix(self, prompts: Sequence[TokenIds]) -> SharedPrefix | None:
        """Returns the KV cache of the tokens that all prompts start with, if sharing pays off.

        Only the tokens that the previous prefix lacks are computed.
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
        if missing and pays_off:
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

    def _current_version(self) -> tuple[int, bool]:
        """Most changes to the weights show in this. One through `.data` does not."""
        changes = sum(weight._version for weight in self._weights if not weight.is_inference())
        return changes, self._adapters.are_merged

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


def _with_whole_groups(model: Any, forwards: Forwards) -> Forwards:
    """Gives the other layers of a partly replaced joined group their own forward functions.

    A layer that stayed joined would compute the whole group's outputs again, and keep them.
    """
    siblings = Forwards()
    for module in all_modules(model):
        for names in (JoinedQkv.names, JoinedGateUp.names):
            group = [
                module._modules[name] for name in names if module._modules.get(name) is not None
            ]
            if any(layer in forwards for layer in group):
                siblings |= {
                    layer: layer.forward for layer in group if "forward" not in vars(layer)
                }
    return siblings | forwards
