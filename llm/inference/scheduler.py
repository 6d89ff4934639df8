"""Continuous batching: chooses the tokens that the next forward pass computes.

Every running request that is decoding gets its next token. Prompts share a budget of tokens, so a
long one is prefilled in chunks and does not hold the others up. When memory runs short, the newest
request is preempted: it gives up its slots, waits, and is computed again later.
"""

from collections import deque
from collections.abc import Iterator
from itertools import islice

from llm.data.batching.layout import common_prefix_length
from llm.inference.kv_cache import MIN_PREFIX_TOKENS, CachedPrefix, KVCache
from llm.inference.requests import Chunk, Request

# How many running, and waiting, requests a new prompt is compared with.
_COMPARED_REQUESTS = 64
# Keeping a recurrent state ends a chunk, and so costs a forward pass.
_MIN_BRANCH_TOKENS = 16
_MIN_PREFILL_TOKENS = 64


class CacheFullError(MemoryError):
    """The only running request needs more slots than there is memory for."""


class Scheduler:
    def __init__(
        self, cache: KVCache, batch_size: int, prefill_tokens: int, is_recurrent: bool
    ) -> None:
        self.cache, self._is_recurrent = cache, is_recurrent
        self._limits = batch_size, prefill_tokens
        # These two are lowered while memory is short.
        self._max_running, self._prefill_tokens = self._limits
        self.waiting = deque[Request]()
        # The oldest comes first.
        self.running: list[Request] = []

    def schedule(self) -> list[Chunk]:
        """Gives the next pass's tokens their slots."""
        chunks: list[Chunk] = []
        budget, index = self._prefill_tokens, 0
        while index < len(self.running) or (budget > 0 and self._admit()):
            request = self.running[index]
            start = len(request.slots)
            end = min(request.length, start + max(budget, 1), *request.branch_points)
            if self.cache.extend(request, end):
                chunks.append(Chunk(request, start, end))
                budget -= end - start if start < request.length - 1 else 0
                index += 1
            elif len(self.running) == 1:
                raise CacheFullError
            else:
                self.preempt(self.running[-1])
                self._max_running = len(self.running)
        return chunks

    def computed(self, chunks: list[Chunk]) -> None:
        """Keeps the recurrent state of each request that has reached a branch point."""
        for request, _, end in chunks:
            if end in request.branch_points:
                request.branch_points.remove(end)
                self.cache.keep_prefix(request)

    def remove(self, request: Request, keep_prefix: bool) -> None:
        if request in self.running:
            if keep_prefix:
                self.cache.keep_prefix(request)
            self.running.remove(request)
            self.cache.release(request)
            self._max_running = min(self._max_running + 1, self._limits[0])
        else:
            self.waiting.remove(request)
        if not (self.running or self.waiting):
            self._max_running, self._prefill_tokens = self._limits

    def preempt(self, request: Request) -> None:
        self.running.remove(request)
        self.cache.release(request)
        self.waiting.appendleft(request)

    def preempt_all(self) -> None:
        for request in self.running[::-1]:
            self.preempt(request)

    def reduce_batch(self) -> bool:
        """Halves the next passes, after one ran out of memory. False if it was already smallest."""
        if len(self.running) <= 1 and self._prefill_tokens <= _MIN_PREFILL_TOKENS:
            return False
        self._max_running = max(len(self.running) // 2, 1)
        self._prefill_tokens = max(self._prefill_tokens // 2, _MIN_PREFILL_TOKENS)
        return True

    def _admit(self) -> bool:
        """Starts the first waiting request, from the longest prefix that is already computed."""
        if not self.waiting or len(self.running) >= self._max_running:
            return False
        request = self.waiting[0]
        sources = list(self._sources(request))
        if self._is_recurrent:
            for source, common in sources:
                if isinstance(source, Request) and any(n <= common for n in source.branch_points):
                    return False  # it is about to compute a state that this request can start from
            reusable: list[tuple[Request | CachedPrefix, int]] = [
                (source, common)
                for source, common in sources
                if isinstance(source, CachedPrefix) and common == len(source.slots)
            ]
        else:
            reusable = [(source, min(common, len(source.slots))) for source, common in sources]
        source, length = max(reusable, key=lambda pair: pair[1], default=(request, 0))
        if length >= MIN_PREFIX_TOKENS:
            self.cache.share(request, source, length)
        if not request.tokens:
            request.cached_tokens = len(request.slots)
        self.running.append(self.waiting.popleft())
        if self._is_recurrent:
            request.branch_points = self._branch_points(request, [n for _, n in sources])
        return True

    def _sources(self, request: Request) -> Iterator[tuple[Request | CachedPrefix, int]]:
        """Each cached prefix and running request, with how many tokens `request` has in common."""
        if not request.may_reuse_prefix:
            return
        # The last token is always computed, for its logits.
        end = len(request.prompt_logprobs) if request.lacks_prompt_logprobs else request.length - 1
        tokens = request.token_range(0, end)
        yield from self.cache.matches(request.adapters, tokens)
        for other in reversed(self.running[-_COMPARED_REQUESTS:]):
            if other.adapters == request.adapters:
                yield other, (common := common_prefix_length(other.prompt, tokens))
                if common == end <= len(other.slots) and not self._is_recurrent:
                    return

    def _branch_points(self, request: Request, common_lengths: list[int]) -> list[int]:
        """Where other prompts leave this one, and its end, which a chat's next turn continues."""
        waiting = islice(self.waiting, _COMPARED_REQUESTS)
        common_lengths += [
            common_prefix_length(request.prompt, other.prompt[:-1])
            for other in waiting
            if other.adapters == request.adapters
        ]
        points = [len(request.slots)]
        for length in sorted(set(common_lengths)):
            if length >= points[-1] + _MIN_BRANCH_TOKENS:
                points.append(length)
        return [point for point in {*points, len(request.prompt)} if point > len(request.slots)]
