"""The generation engine. Requests join, leave and are aborted at any step, with own settings."""

import functools
import math
from collections.abc import Generator, Hashable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import islice
from typing import Any, Self

import torch
from torch import Tensor

from llm.checks import record_fallback
from llm.errors import InputError, ScullerError
from llm.inference.executor import (
    OUT_OF_MEMORY_ADVICE,
    Executor,
    NotFiniteError,
    context_length,
)
from llm.inference.kv_cache import KVCache
from llm.inference.labels import LabelChooser
from llm.inference.logits import run_chunks, score_prompt
from llm.inference.requests import Reply, Request, SamplingParams, StepOutput
from llm.inference.sampling import ReplyWriter, Sampler
from llm.inference.scheduler import CacheFullError, Scheduler
from llm.inference.scoring import score_continuations
from llm.inference.stock_generation import StockBatch, next_stock_batch
from llm.modeling.devices import is_out_of_memory
from llm.modeling.precision import Precision
from llm.modeling.runner import Runner

__all__ = ["OUT_OF_MEMORY_ADVICE", "Engine", "NotFiniteError", "context_length"]

NewRequest = tuple[Hashable, Sequence[int], SamplingParams]

# The prompt tokens in one pass. More would be no faster, and would delay the running requests.
_CPU_PREFILL_TOKENS, _DEVICE_PREFILL_TOKENS = 512, 4096
# What stays cached of finished requests, for each place in the batch.
_PREFIXES_PER_PLACE, _PREFIX_TOKENS_PER_PLACE = 2, 512
_MAX_PREFIXES = 64

_MLA_FALLBACK = (
    "This model generates through its own `generate`, whose KV cache stays compressed under MLA: "
    "the same result, without continuous batching."
)
_ROPE_FALLBACK = (
    "Rows long enough to change the model's rotary scaling go through its own `generate`: the same "
    "result, more slowly."
)
_MEMORY_FALLBACK = (
    "The device ran short of memory, so fewer requests run at a time: the same result, more slowly."
)


class Engine(Executor):
    """One thread must make all calls. Only `check` is safe from another.

    At most `batch_size` requests run at a time, and the others wait in order of arrival.
    """

    def __init__(self, runner: Runner, batch_size: int, tokenizer: Any = None) -> None:
        """Scoring needs no tokenizer."""
        super().__init__(runner, batch_size)
        self.tokenizer = tokenizer
        prefill = _CPU_PREFILL_TOKENS if runner.device.type == "cpu" else _DEVICE_PREFILL_TOKENS
        self._scheduler = Scheduler(
            KVCache(runner.prefix), batch_size, prefill, runner.is_recurrent
        )
        self._max_prefix_tokens = _PREFIX_TOKENS_PER_PLACE * batch_size
        self._writers: dict[Hashable, ReplyWriter] = {}
        # The requests that the scheduler does not have.
        self._waiting_for_labels: list[Request] = []
        self._waiting_for_stock: list[Request] = []
        self._stock_batch: StockBatch | None = None
        self._stock_batch_size = batch_size
        self._chooser: LabelChooser | None = None

    @classmethod
    def of(cls, model: Any, batch_size: int, fast: bool = True, tokenizer: Any = None) -> Self:
        """Computes in the narrowest dtype that the model's weights have."""
        if type(batch_size) is not int or batch_size < 1:
            raise InputError(f"batch_size = {batch_size!r}: must be at least 1.")
        dtypes = {weight.dtype for weight in model.parameters() if weight.is_floating_point()}
        dtype = min(dtypes, key=lambda each: each.itemsize)
        return cls(Runner(model, Precision(dtype, dtype, dtype), fast), batch_size, tokenizer)

    @property
    def adapters(self) -> list[str]:
        return list(self._adapters.names)

    @property
    def can_run_base(self) -> bool:
        """Whether a request may ask for `BASE_MODEL`."""
        return self._adapters.can_run_base

    @property
    def has_work(self) -> bool:
        return bool(self._writers)

    @property
    def num_running(self) -> int:
        return len(self._scheduler.running) + len(
            self._stock_batch.rows if self._stock_batch else ()
        )

    @property
    def num_waiting(self) -> int:
        return len(self._writers) - self.num_running

    @property
    def cache_bytes(self) -> int:
        return self._scheduler.cache.nbytes

    def check(self, tokens: Sequence[int], params: SamplingParams) -> None:
        """Raises the InputError that `add_request` would."""
        self._new_writer(None, tokens, params)

    def add_request(self, id: Hashable, tokens: Sequence[int], params: SamplingParams) -> None:
        """Queues a prompt. `id` names it in the outputs of `step`."""
        if id in self._writers:
            raise InputError(f"There is already a request {id!r:.60}. Give each one its own id.")
        writer = self._new_writer(id, tokens, params)
        request = writer.request
        # Our cache would hold MLA's expanded keys and values, which are many times larger.
        has_latent_cache = bool(getattr(self.runner.config, "kv_lora_rank", None))
        rescales_rope = (
            request.length + max(request.max_new_tokens - 1, 0) > self.rope_stable_length
        )
        if params.labels:
            self._waiting_for_labels.append(request)
        elif self.runner.flat and not (has_latent_cache or rescales_rope):
            self._scheduler.waiting.append(request)
        else:
            self._waiting_for_stock.append(request)
            if self.runner.flat:
                record_fallback(
                    self.runner.fallbacks, _MLA_FALLBACK if has_latent_cache else _ROPE_FALLBACK
                )
        self._writers[id] = writer

    def step(self) -> list[StepOutput]:
        """Runs the next forward pass, and returns an output for each request that has news.

        A request that fails gets an output with the error, and the others go on.
        """
        if not self._writers:
            return []
        with self.computing():
            if self._stock_batch:  # the model itself may hold its state, so nothing else can run
                outputs = self._step_stock_batch(self._stock_batch)
            elif self._is_next(self._waiting_for_stock):
                outputs = self._step_stock_batch(self._start_stock_batch())
            elif self._is_next(self._waiting_for_labels):
                outputs = self._choose_labels()
            else:
                outputs = self._step_scheduled()
            for output in outputs:
                self._complete(output)
            self._trim_cache()
        return outputs

    def abort(self, id: Hashable) -> None:
        """Drops a request, which then has no further output. An unknown id is ignored."""
        if id in self._writers:
            self._remove(id, keep_prefix=True)
            self._trim_cache()

    def reset_cache(self) -> None:
        """Frees the KV cache. Requests that were running are computed again."""
        self._end_stock_batch()
        self._scheduler.preempt_all()
        self._scheduler.cache = KVCache(self.runner.prefix)
        super().reset_cache()

    def stream(self, requests: Iterable[NewRequest]) -> Generator[StepOutput, None, None]:
        """Runs (id, tokens, params) to their ends, and yields every output.

        It raises the error of a request that fails. However it ends, no request is left.
        """
        if self._writers:
            raise InputError("The engine has other requests. Finish or abort them first.")
        requests, limit = iter(requests), self._max_prefix_tokens
        # Prompts that come together share their prefixes as they run, so few need to stay.
        self._max_prefix_tokens = limit if self.runner.is_recurrent else _PREFIX_TOKENS_PER_PLACE
        try:
            with self.running():
                while True:
                    for request in islice(requests, max(2 * self.batch_size - self.num_waiting, 0)):
                        self.add_request(*request)
                    if not self._writers:
                        return
                    for output in self.step():
                        if output.error:
                            raise output.error
                        yield output
        finally:
            self._max_prefix_tokens = limit
            for id in list(self._writers):
                self._remove(id, keep_prefix=False)

    def generate(self, requests: Iterable[NewRequest]) -> Iterator[tuple[Any, Reply]]:
        """Like `stream`, but yields only each id with its reply, as it finishes."""
        with closing(self.stream(requests)) as outputs:
            yield from ((output.id, output.reply) for output in outputs if output.reply)

    @functools.cached_property
    def _sampler(self) -> Sampler:
        if self.tokenizer is None:
            raise InputError("Generating needs the tokenizer. Pass it to the engine.")
        return Sampler(self.runner.model, self.tokenizer)

    def _label_chooser(self, params: SamplingParams) -> LabelChooser:
        chooser, labels = self._chooser, tuple(params.labels or ())
        if chooser is None or chooser.labels != labels:
            chooser = self._chooser = LabelChooser(labels, self.tokenizer)
        return chooser

    def _new_writer(
        self, id: Hashable, tokens: Sequence[int], params: SamplingParams
    ) -> ReplyWriter:
        if not len(tokens):
            raise InputError("The prompt has no tokens. Give it some text.")
        # The model never reads a reply's last token, so that needs no position.
        length = len(tokens)
        if params.labels:
            length += max(map(len, self._label_chooser(params).tokens(params.continues_text))) - 1
        if length > self.positions:
            rest = ", with the longest label" if params.labels else ""
            raise InputError(
                f"The prompt has {length:,} tokens{rest}, and the model takes only "
                f"{self.positions:,}. Shorten it."
            )
        if params.logit_bias:
            self.token_ids(list(params.logit_bias))
        limit = min(params.max_new_tokens, max(self.positions - len(tokens), 1))
        adapters = self._adapters.resolve(params.adapter)
        request = Request(id, self.token_ids(tokens), params, adapters, limit)
        return ReplyWriter(self._sampler, request)

    def _is_next(self, waiting: list[Request]) -> bool:
        """Whether the first of these requests came before all others that wait."""
        if not waiting or self.num_running == self.batch_size:
            return False
        queues = (self._waiting_for_stock, self._waiting_for_labels, self._scheduler.waiting)
        firsts = [queue[0] for queue in queues if queue]
        return waiting[0] is next(w.request for w in self._writers.values() if w.request in firsts)

    def _step_scheduled(self) -> list[StepOutput]:
        scheduler = self._scheduler
        try:
            requests, logits = run_chunks(self, scheduler.cache, chunks := scheduler.schedule())
            scheduler.computed(chunks)
            outputs = self._sample(requests, logits)
        except BaseException as error:
            is_short = is_out_of_memory(error)
            culprit = None
            if isinstance(error, CacheFullError) or (is_short and not scheduler.reduce_batch()):
                culprit = scheduler.running[0]
            scheduler.preempt_all()  # their newest slots may not have been written
            if not is_short:
                raise
            scheduler.cache = KVCache(self.runner.prefix)
            return self._after_running_out_of_memory(culprit)
        return [output for output in outputs if not self._retries_alone(output)]

    def _sample(self, requests: list[Request], logits: list[Tensor]) -> list[StepOutput]:
        writers = [self._writers[request.id] for request in requests]
        outputs, rows = [], []
        for row, (request, writer) in enumerate(zip(requests, writers, strict=True)):
            if not request.tokens and any(math.isnan(x.logprob) for x in request.prompt_logprobs):
                outputs.append(StepOutput(request.id, error=NotFiniteError()))
            elif not request.max_new_tokens:
                outputs.append(StepOutput(request.id, reply=writer.reply("length")))
            else:
                rows.append(row)
        if rows:
            joined = torch.cat(logits) if len(logits) > 1 else logits[0]
            joined = joined[rows] if outputs else joined
            outputs += self._sampler.step([writers[row] for row in rows], joined)
        return outputs

    def _retries_alone(self, output: StepOutput) -> bool:
        """Masked attention spreads a NaN to earlier tokens, so a shared prefix may be the cause."""
        request = self._writers[output.id].request
        if not (isinstance(output.error, NotFiniteError) and request.may_reuse_prefix):
            return False
        request.may_reuse_prefix = False
        self._scheduler.cache.forget_prefixes_of(request)
        self._scheduler.preempt(request)
        return True

    def _start_stock_batch(self) -> StockBatch:
        size = min(self.batch_size - self.num_running, self._stock_batch_size)
        requests = next_stock_batch(self, self._waiting_for_stock, size)
        self._waiting_for_stock = [each for each in self._waiting_for_stock if each not in requests]
        self._stock_batch = StockBatch(self.runner, requests)
        return self._stock_batch

    def _step_stock_batch(self, batch: StockBatch) -> list[StepOutput]:
        requests = list(batch.rows)
        try:
            for request in requests:
                if request.lacks_prompt_logprobs:
                    score_prompt(self, request)
            self.heartbeat()
            self.usage.computed_tokens += batch.next_pass_tokens
            with self.fast_path(stock=True), self._adapters.only(batch.adapters):
                return self._sample(requests, [batch.logits()])
        except BaseException as error:
            self._end_stock_batch()
            if not is_out_of_memory(error):
                raise
            self._stock_batch_size = max(len(requests) // 2, 1)
            return self._after_running_out_of_memory(requests[0] if len(requests) == 1 else None)

    def _end_stock_batch(self) -> None:
        """Its requests that have not finished wait again."""
        batch, self._stock_batch = self._stock_batch, None
        if batch:
            batch.close()
            self._waiting_for_stock[:0] = batch.rows
            self._stock_batch_size = min(self._stock_batch_size + 1, self.batch_size)
            with self.scoring():
                self.reset_rope_scaling()

    def _choose_labels(self) -> list[StepOutput]:
        adapters = self._waiting_for_labels[0].adapters
        requests = [each for each in self._waiting_for_labels if each.adapters == adapters]
        return self._score_labels(requests[: self.batch_size])

    def _score_labels(self, requests: list[Request]) -> list[StepOutput]:
        choosers = [self._label_chooser(request.params) for request in requests]
        asked = [c.scoring_request(request) for c, request in zip(choosers, requests, strict=True)]
        outputs = []

        def finish(index: int, log_probabilities: list[float]) -> None:
            reply = choosers[index].reply(requests[index], log_probabilities)
            outputs.append(StepOutput(requests[index].id, reply.tokens, reply.text, reply=reply))

        try:
            score_continuations(self, asked, finish, requests[0].adapters)
            return outputs
        except (NotFiniteError, RuntimeError, MemoryError) as error:
            if not (is_out_of_memory(error) or isinstance(error, NotFiniteError)):
                raise
            is_short = is_out_of_memory(error)
        if len(requests) > 1:
            return [output for request in requests for output in self._score_labels([request])]
        if is_short:
            return self._after_running_out_of_memory(requests[0])
        return [StepOutput(requests[0].id, error=NotFiniteError())]

    def _after_running_out_of_memory(self, culprit: Request | None) -> list[StepOutput]:
        """`culprit` is a request that does not fit even alone."""
        if culprit is None:
            record_fallback(self.runner.fallbacks, _MEMORY_FALLBACK)
            return []
        error = ScullerError(
            f"The device ran out of memory on a request of {culprit.length:,} tokens. Shorten it, "
            "or set dtype, weight_quantize_algo or device_map."
        )
        return [StepOutput(culprit.id, error=error)]

    def _complete(self, output: StepOutput) -> None:
        """Adds what the output says of the prompt, and removes its request if that has finished."""
        request = self._writers[output.id].request
        output.cached_tokens = request.cached_tokens
        if request.params.prompt_logprobs is not None and len(request.tokens) <= 1:
            output.prompt_logprobs = None if output.error else [None, *request.prompt_logprobs]
        if output.reply and not request.params.labels:  # scoring counts for itself
            self.usage.prompt_tokens += len(request.prompt)
            self.usage.generated_tokens += len(request.tokens)
        if output.finished:
            self._remove(output.id, keep_prefix=not output.error)

    def _remove(self, id: Hashable, keep_prefix: bool) -> None:
        request, batch = self._writers.pop(id).request, self._stock_batch
        if batch and request in batch.rows:
            del batch.rows[request]
            if not batch.rows:
                self._end_stock_batch()
        elif request in self._waiting_for_stock:
            self._waiting_for_stock.remove(request)
        elif request in self._waiting_for_labels:
            self._waiting_for_labels.remove(request)
        else:
            self._scheduler.remove(request, keep_prefix)

    def _trim_cache(self) -> None:
        count = min(_PREFIXES_PER_PLACE * (self.batch_size + 1), _MAX_PREFIXES)
        self._scheduler.cache.trim(self._scheduler.running, count, self._max_prefix_tokens)
