"""What the chat and completion endpoints share: sampling settings, usage and the reply's frame."""

import dataclasses
import json
import logging
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from typing import Any, ClassVar

from llm.inference.requests import Reply, SamplingParams, StepOutput
from llm.serving.errors import ApiError
from llm.serving.models import ServedModel
from llm.serving.protocol import GenerationRequest
from llm.serving.worker import Choice, Job

logger = logging.getLogger(__name__)

Json = dict[str, Any]


class Generation(ABC):
    """One request, from its parameters to its response. Building it tokenizes, so it may block."""

    id_prefix: ClassVar[str]
    object_name: ClassVar[str]
    chunk_name: ClassVar[str]

    def __init__(self, request: GenerationRequest, model: ServedModel) -> None:
        self.model, self.choices = model, list[Choice]()
        self._request, self._started = request, time.perf_counter()
        name = f"{self.id_prefix}-{secrets.token_hex(12)}"
        self._header: Json = {"id": name, "created": int(time.time()), "model": model.name}
        self._prompt_tokens = self._cached_tokens = self._completion_tokens = 0

    @abstractmethod
    def deltas(self, index: int, output: StepOutput) -> Iterator[Json]:
        """The entries of `choices` to stream for a choice's new output."""

    @abstractmethod
    def whole(self, index: int, deltas: list[Json]) -> Json:
        """The entry of `choices` that says the same as a choice's `deltas`."""

    def add_prompt(
        self, tokens: list[int], max_tokens: int | None, default_max: int, **settings: Any
    ) -> None:
        """Adds `n` choices. `settings` are the endpoint's own `SamplingParams`."""
        request, model = self._request, self.model
        room = model.engine.positions - len(tokens)
        if room < (1 if max_tokens is None else max_tokens):
            need = "Shorten it"
            if room > 0:
                need = f"That leaves {room:,} for the reply, so shorten it or lower max_tokens"
            raise ApiError(
                f"The model's maximum context length is {model.engine.positions:,} tokens, and the "
                f"prompt has {len(tokens):,}. {need}.",
                code="context_length_exceeded",
            )
        names = {"min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"}
        bias = {int(token): value for token, value in request.logit_bias.items()}
        params = SamplingParams(
            max_new_tokens=min(room, default_max) if max_tokens is None else max_tokens,
            temperature=request.temperature if request.top_p else 0.0,
            top_p=request.top_p or 1.0,
            top_k=max(request.top_k, 0),
            stop_strings=[request.stop] if isinstance(request.stop, str) else request.stop,
            logit_bias=bias | settings.pop("logit_bias", {}),
            adapter=model.adapter,
            end_tokens=model.end_tokens,
            keep_special_tokens=True,
            **request.model_dump(include={*names, "ignore_eos"}),
            **settings,
        )
        model.engine.check(tokens, params)
        self._prompt_tokens += len(tokens)
        for sample in range(request.n):
            seed = None if request.seed is None else (request.seed % 2**64, sample)
            self.choices.append(Choice(tokens, dataclasses.replace(params, seed=seed)))

    async def response(self, job: Job) -> Json:
        deltas: list[list[Json]] = [[] for _ in self.choices]
        async for delta in self._all_deltas(job):
            deltas[delta["index"]].append(delta)
        choices = [self.whole(index, each) for index, each in enumerate(deltas)]
        return self._header | {
            "object": self.object_name,
            "choices": choices,
            "usage": self._usage(),
        }

    async def events(self, job: Job) -> AsyncIterator[str]:
        """Server-sent events. The status has been sent by now, so an error is an event too."""
        header = self._header | {"object": self.chunk_name}
        has_usage = self._request.stream_options.include_usage
        header |= {"usage": None} if has_usage else {}
        try:
            async for delta in self._all_deltas(job):
                yield _event(header | {"choices": [delta]})
            if has_usage:
                yield _event(header | {"choices": [], "usage": self._usage()})
        except ApiError as error:
            yield _event(error.body())
        yield "data: [DONE]\n\n"

    async def _all_deltas(self, job: Job) -> AsyncIterator[Json]:
        started = set[int]()
        async for index, output in job.outputs():
            self._completion_tokens += len(output.tokens)
            if index not in started and index % self._request.n == 0:  # a prompt counts once
                self._cached_tokens += output.cached_tokens
            started.add(index)
            for delta in self.deltas(index, output):
                yield {"index": index, "logprobs": None, "finish_reason": None} | delta
        logger.info(
            f"{self.model.name}: {self._prompt_tokens:,} prompt and {self._completion_tokens:,} "
            f"reply tokens in {time.perf_counter() - self._started:.1f} s."
        )

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }


def finish_reason(reply: Reply) -> str:
    return "length" if reply.finish_reason == "length" else "stop"


def _event(data: Json) -> str:
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"
