"""Sampling: chooses each request's next token by its own settings, and detects the reply's end."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llm.data.chat.templates import stop_tokens
from llm.errors import ScullerError
from llm.inference.detokenizer import Detokenizer, decode
from llm.inference.executor import NotFiniteError
from llm.inference.json_schema import (
    CACHED_GRAMMARS,
    Grammar,
    GrammarMatcher,
    grammar_vocabulary,
    schema_grammar,
)
from llm.inference.requests import Reply, Request, SamplingParams, StepOutput, TokenLogprob
from llm.modeling.structure import eos_token_ids

_TINY = torch.finfo(torch.float32).tiny


class Sampler:
    """Holds what all requests to one model have in common."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.tokenizer, config = tokenizer, model.generation_config
        self.vocab_size = model.config.get_text_config().vocab_size
        self.repetition_penalty = config.repetition_penalty or 1.0
        self._tokenizer_ends, self._model_ends = stop_tokens(tokenizer), eos_token_ids(config)
        self._grammar_vocabularies: dict[frozenset[int], Any] = {}
        self._grammar = functools.lru_cache(CACHED_GRAMMARS)(Grammar)
        added = tokenizer.added_tokens_decoder.items()
        self.special_tokens = {token.content: number for number, token in added if token.special}

    def matcher(self, params: SamplingParams) -> GrammarMatcher | None:
        """Raises InputError if the schema or the grammar cannot be enforced."""
        schema = params.json_schema
        grammar = params.grammar if schema is None else schema_grammar(schema)
        if grammar is None:
            return None
        if (ends := self.end_tokens(params)) not in self._grammar_vocabularies:
            vocabulary = grammar_vocabulary(self.tokenizer, ends, self.vocab_size)
            self._grammar_vocabularies[ends] = vocabulary
        return GrammarMatcher(self._grammar(self._grammar_vocabularies[ends], grammar))

    def end_tokens(self, params: SamplingParams) -> frozenset[int]:
        own = self._tokenizer_ends if params.end_tokens is None else params.end_tokens
        return frozenset([*own, *self._model_ends])

    def step(self, writers: Sequence["ReplyWriter"], logits: Tensor) -> list[StepOutput]:
        """Adds a token to each reply, from `logits` of [replies, vocabulary].

        A reply that cannot get one is left as it was, and its output has the error.
        """
        scores = logits = logits.float()
        errors: dict[int, ScullerError] = {}
        if adjusted := [row for row, writer in enumerate(writers) if writer.adjusts_logits]:
            scores = logits.clone()
        for row in adjusted:
            try:
                writers[row].adjust(scores[row])
            except ScullerError as error:
                errors[row] = error
        tokens = _choose(writers, scores)
        errors = {row: NotFiniteError() for row, token in enumerate(tokens) if token < 0} | errors
        good = [(row, each.params) for row, each in enumerate(writers) if row not in errors]

        logprobs: dict[int, TokenLogprob] = {}
        if tops := {row: params.logprobs for row, params in good if params.logprobs is not None}:
            found = token_logprobs(logits[[*tops]], [tokens[row] for row in tops], [*tops.values()])
            logprobs = dict(zip(tops, found, strict=True))
        if rows := [row for row, params in good if params.sampling_logprobs]:
            scaled = _with_temperature(scores[rows], [writers[row].params for row in rows])
            found = token_logprobs(scaled, [tokens[row] for row in rows], [0] * len(rows))
            for row, each in zip(rows, found, strict=True):
                writers[row].sampling_logprobs.append(each.logprob)
        return [
            StepOutput(writer.request.id, error=errors[row])
            if row in errors
            else writer.append(tokens[row], logprobs.get(row))
            for row, writer in enumerate(writers)
        ]


class ReplyWriter:
    """One request's sampling state. It appends to `request.tokens`."""

    def __init__(self, sampler: Sampler, request: Request) -> None:
        self.request, self.params, self._tokenizer = request, request.params, sampler.tokenizer
        params = request.params
        # Decoding may drop special tokens, so one that is a stop string is detected by its id.
        named = (sampler.special_tokens.get(stop) for stop in params.stop_strings)
        self._end_tokens = {*named, *(() if params.ignore_eos else sampler.end_tokens(params))}
        self._penalty = params.repetition_penalty or sampler.repetition_penalty
        self._matcher = sampler.matcher(params)
        self._has_offsets = bool(
            params.logit_bias or params.presence_penalty or params.frequency_penalty
        )
        self.adjusts_logits = bool(self._penalty != 1 or self._has_offsets or self._matcher)
        self._rng = None if params.is_greedy else np.random.default_rng(params.seed)
        # The random number for the next token. A step that is repeated uses the same one.
        self.draw = self._next_draw()
        self._detokenizer = Detokenizer(sampler.tokenizer, params, request.prompt)
        self._logprobs: list[TokenLogprob] = []
        self.sampling_logprobs: list[float] = []
        # [vocabulary]: the tokens in the prompt or the reply, and what is added to the logits.
        self._seen: Tensor | None = None
        self._offsets: Tensor | None = None

    def adjust(self, logits: Tensor) -> None:
        """Applies the penalties and the grammar to `logits` of [vocabulary], in place."""
        if self._penalty != 1:
            if self._seen is None:
                self._seen = torch.zeros_like(logits, dtype=torch.bool)
                self._seen[self.request.prompt.tolist()] = True
            penalized = torch.where(logits < 0, logits * self._penalty, logits / self._penalty)
            torch.where(self._seen, penalized, logits, out=logits)
        if self._has_offsets:
            if self._offsets is None:
                offsets, bias = np.zeros(len(logits), np.float32), self.params.logit_bias or {}
                offsets[list(bias)] = list(bias.values())
                self._offsets = torch.from_numpy(offsets).to(logits.device)
            logits += self._offsets
        if self._matcher:
            logits.masked_fill_(self._matcher.ruled_out(len(logits)).to(logits.device), -torch.inf)

    def append(self, token: int, logprob: TokenLogprob | None) -> StepOutput:
        request, params = self.request, self.params
        if self._seen is not None:
            self._seen[token] = True
        if self._offsets is not None:
            presence = 0 if token in request.tokens else params.presence_penalty
            self._offsets[token] -= presence + params.frequency_penalty
        if self._matcher:
            self._matcher.consume(token)
        request.tokens.append(token)
        self.draw = self._next_draw()
        output = StepOutput(request.id, [token], logprobs=[logprob] if logprob else [])
        self._logprobs += output.logprobs

        is_end = token in self._end_tokens
        is_last = is_end or len(request.tokens) == request.max_new_tokens
        output.text = self._detokenizer.add([] if is_end else [token], is_last)
        if self._detokenizer.found_stop_string:
            output.reply = self.reply("stop")
        elif is_last:
            output.reply = self.reply("end" if is_end else "length")
        return output

    def reply(self, finish_reason: str) -> Reply:
        request, params = self.request, self.params
        return Reply(
            self._detokenizer.text,
            request.tokens,
            finish_reason,
            len(request.prompt),
            logprobs=None if params.logprobs is None else [self._entry(*x) for x in self._logprobs],
            sampling_logprobs=self.sampling_logprobs if params.sampling_logprobs else None,
        )

    def _entry(self, token: int, logprob: float, top: Sequence[Any] = ()) -> dict[str, Any]:
        entry = {"token": decode(self._tokenizer, [token], special=True), "logprob": logprob}
        return entry | {"top_logprobs": [self._entry(*each) for each in top]} if top else entry

    def _next_draw(self) -> float:
        """Never 0, which could pick a token of probability 0."""
        return 1 - self._rng.random() if self._rng else 1.0


def token_logprobs(
    logits: Tensor, tokens: Sequence[int], top_counts: Sequence[int]
) -> list[TokenLogprob]:
    """For each row of `logits`, its token's log-probability, and so many of the most likely."""
    logprobs = logits.float().log_softmax(-1)
    chosen = logprobs[range(len(tokens)), tokens].tolist()
    tops: list[list[tuple[int, float]]] = [[] for _ in tokens]
    if most := min(max(top_counts), logprobs.shape[1]):
        values, best = (each.tolist() for each in logprobs.topk(most))
        tops = [list(zip(best[n], values[n], strict=True))[:k] for n, k in enumerate(top_counts)]
    return list(map(TokenLogprob, tokens, chosen, tops))


def _choose(writers: Sequence[ReplyWriter], logits: Tensor) -> list[int]:
    """A row whose logits are not finite gets -1."""
    best, tokens = logits.max(-1)
    groups = defaultdict(list)
    for row, writer in enumerate(writers):
        if not writer.params.is_greedy:
            groups[writer.params.top_k, writer.params.top_p, writer.params.min_p].append(row)
    for cuts, rows in groups.items():
        own = logits if len(rows) == len(logits) else logits[rows]
        scaled = _with_temperature(own, [writers[row].params for row in rows])
        # CUDA sums in parallel, so in fp32 a removed token could gain a rounding error.
        dtype = torch.float64 if logits.is_cuda else None
        cumulative = _probabilities(scaled, *cuts).cumsum(-1, dtype=dtype)
        draws = torch.tensor([[writers[row].draw] for row in rows]).to(cumulative)
        tokens[rows] = torch.searchsorted(cumulative, draws * cumulative[:, -1:]).flatten()
    return torch.where(best.isfinite(), tokens, -1).tolist()


def _with_temperature(logits: Tensor, params: Sequence[SamplingParams]) -> Tensor:
    """The largest logit becomes 0 first, or a tiny temperature would make it infinite."""
    temperatures = torch.tensor([[each.temperature or 1.0] for each in params], dtype=torch.float64)
    temperatures = temperatures.clamp(_TINY, 1 / _TINY).float().to(logits.device)
    return (logits - logits.amax(-1, keepdim=True)).div_(temperatures)


def _probabilities(logits: Tensor, top_k: int, top_p: float, min_p: float) -> Tensor:
    """The softmax, with 0 for each token that is cut off. It overwrites `logits`."""
    size = logits.shape[1]
    if 0 < top_k < size:
        logits.masked_fill_(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
    probabilities = logits.softmax(-1)
    if top_p == 1 and not min_p:
        return probabilities
    least = probabilities.amax(-1, keepdim=True) * min_p
    if top_p < 1:
        ranked = probabilities.topk(top_k).values if 0 < top_k < size else _sorted(probabilities)
        last = (ranked.cumsum(-1) < top_p).sum(-1, keepdim=True).clamp(max=ranked.shape[1] - 1)
        least = torch.maximum(least, ranked.gather(1, last))
    return probabilities.masked_fill_(probabilities < least, 0)


def _sorted(x: Tensor) -> Tensor:
    """Each row from its largest value down. On a CPU, NumPy sorts many times faster than torch."""
    if x.is_cpu:
        return torch.from_numpy(np.sort(x.numpy())).flip(-1)
    return x.sort(descending=True).values
