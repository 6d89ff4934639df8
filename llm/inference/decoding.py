"""Sampling: chooses each request's next token, and detects where its reply ends."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from llm.arguments import GenerateArgument
from llm.data.chat.templates import stop_tokens
from llm.inference.engine import NotFiniteError, TokenIds
from llm.inference.json_schema import SchemaConstraint
from llm.modeling.structure import eos_token_ids


@dataclass(frozen=True)
class Reply:
    text: str
    # Includes any end token or stop string, which `text` leaves out.
    tokens: list[int]
    # `end` for an end token, `stop` for a stop string, or `length`.
    finish_reason: str
    prompt_tokens: int
    prompt_truncated: bool = False
    # With `labels`: each label's probability. They add up to 1.
    label_probabilities: dict[str, float] | None = None
    # With `logprobs`: for each of `tokens`, its `token` as text, its `logprob` and any
    # `top_logprobs`. They are the model's own, before any temperature, penalty or schema.
    logprobs: list[dict[str, Any]] | None = None


@dataclass(eq=False)
class Request:
    """One prompt, and its reply so far. `number` seeds its sampling, whatever else is batched."""

    number: int
    prompt: TokenIds
    max_new_tokens: int
    continues_text: bool = False
    tokens: list[int] = field(default_factory=list)
    reply: Reply | None = None
    streamed_characters: int = 0
    rng: np.random.Generator | None = None
    # [vocabulary]: which tokens are in the prompt or the reply, for the repetition penalty.
    seen_tokens: Tensor | None = None
    logprobs: list[dict[str, Any]] = field(default_factory=list)
    # Where the reply is in the JSON schema.
    matcher: Any = None


class Sampler:
    """Turns logits into tokens and text. `on_text` gets each new piece of text, for streaming."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        args: GenerateArgument,
        keep_special_tokens: bool = False,
    ) -> None:
        self.keep_special_tokens = keep_special_tokens
        self.tokenizer, self.args = tokenizer, args
        self.on_text: Callable[[str], None] | None = None
        config = model.generation_config
        self.penalty = args.repetition_penalty or config.repetition_penalty or 1.0
        self.stop_strings = args.stop_strings or []
        # Decoding may drop special tokens, so one that is a stop string is detected by its id.
        added = tokenizer.added_tokens_decoder.items()
        named = [
            number
            for number, token in added
            if token.special and token.content in self.stop_strings
        ]
        self.end_tokens = {*stop_tokens(tokenizer), *eos_token_ids(config), *named}
        self.constraint = None
        if args.json_schema is not None:
            size = model.config.get_text_config().vocab_size
            self.constraint = SchemaConstraint(args.json_schema, tokenizer, self.end_tokens, size)
        self.warpers = []
        if not args.is_greedy:
            self.warpers.append(TemperatureLogitsWarper(float(args.temperature)))
            self.warpers += [TopKLogitsWarper(args.top_k)] if args.top_k else []
            self.warpers += [TopPLogitsWarper(args.top_p)] if args.top_p < 1 else []

    def step(self, requests: Sequence[Request], logits: Tensor) -> None:
        """Appends a token to each request, and sets its `reply` if that token was the last.

        `logits` is [requests, vocabulary].
        """
        tokens = self._choose(requests, logits.float())
        if min(tokens) < 0:
            raise NotFiniteError
        if self.args.logprobs:
            self._record_logprobs(requests, tokens, logits.float())
        for request, token in zip(requests, tokens, strict=True):
            request.tokens.append(token)
            if request.matcher:
                request.matcher.consume_token(token)
            is_full = len(request.tokens) == request.max_new_tokens
            reason = "end" if token in self.end_tokens else "length" if is_full else None
            if reason or self.stop_strings or self.on_text:
                self._update_text(request, reason)

    def _choose(self, requests: Sequence[Request], logits: Tensor) -> list[int]:
        """A row whose logits are not finite gets -1."""
        if self.penalty != 1:
            seen_tokens = torch.stack([self._seen_tokens(request, logits) for request in requests])
            penalised = torch.where(logits < 0, logits * self.penalty, logits / self.penalty)
            logits = torch.where(seen_tokens, penalised, logits)
        if self.constraint:
            for request in requests:
                request.matcher = request.matcher or self.constraint.new_matcher()
            logits = self.constraint.mask([request.matcher for request in requests], logits)
        best, tokens = logits.max(-1)
        if self.warpers:
            logits = logits - best[:, None]  # or a tiny temperature would make them infinite
            for warp in self.warpers:
                logits = warp(None, logits)
            # CUDA sums in parallel, so in fp32 a removed token could gain a rounding error.
            cumulative = logits.softmax(-1).cumsum(
                -1, dtype=torch.float64 if logits.is_cuda else None
            )
            draws = torch.tensor([[self._uniform(request)] for request in requests]).to(cumulative)
            tokens = torch.searchsorted(cumulative, draws * cumulative[:, -1:]).flatten()
        return torch.where(best.isfinite(), tokens, -1).tolist()

    def _record_logprobs(
        self, requests: Sequence[Request], tokens: list[int], logits: Tensor
    ) -> None:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            return {"token": decode(self.tokenizer, [token], special=True), "logprob": logprob}

        logprobs = logits.log_softmax(-1)
        chosen = logprobs[range(len(tokens)), tokens].tolist()
        top_values, top_tokens = (each.tolist() for each in logprobs.topk(self.args.top_logprobs))
        for row, request in enumerate(requests):
            request.logprobs.append(entry(tokens[row], chosen[row]))
            if top := list(map(entry, top_tokens[row], top_values[row])):
                request.logprobs[-1]["top_logprobs"] = top

    def _uniform(self, request: Request) -> float:
        request.rng = request.rng or np.random.default_rng([self.args.seed, request.number])
        return 1 - request.rng.random()  # never 0, which could pick a token of probability 0

    def _seen_tokens(self, request: Request, logits: Tensor) -> Tensor:
        if request.seen_tokens is None:
            request.seen_tokens = torch.zeros_like(logits[0], dtype=torch.bool)
        request.seen_tokens[request.tokens[-1:] or request.prompt.tolist()] = True
        return request.seen_tokens

    def _update_text(self, request: Request, reason: str | None) -> None:
        tokens = request.tokens[:-1] if reason == "end" else request.tokens
        text = decode(self.tokenizer, tokens, self.keep_special_tokens)
        if request.continues_text:  # alone, SentencePiece would drop its leading space
            anchor = request.prompt[-4:].tolist()
            before, both = (decode(self.tokenizer, t, True) for t in (anchor, anchor + tokens))
            text = both.removeprefix(before) if both.startswith(before) else text
        if stop_strings := [text.index(stop) for stop in self.stop_strings if stop in text]:
            text, reason = text[: min(stop_strings)], "stop"
        if reason:
            logprobs = request.logprobs if self.args.logprobs else None
            request.reply = Reply(
                text, request.tokens, reason, len(request.prompt), logprobs=logprobs
            )
            request.seen_tokens = request.matcher = None  # frees their memory
        safe = text if reason else self._safe_to_stream(text)
        if self.on_text and len(safe) > request.streamed_characters:
            self.on_text(safe[request.streamed_characters :])
            request.streamed_characters = len(safe)

    def _safe_to_stream(self, text: str) -> str:
        """Holds back an incomplete character, and what may be the start of a stop string."""
        text = text.rstrip("\ufffd")
        partial_stops = (
            n for stop in self.stop_strings for n in range(len(stop)) if text.endswith(stop[:n])
        )
        return text[: len(text) - max(partial_stops, default=0)]


def decode(tokenizer: Any, tokens: Sequence[int], special: bool = False) -> str:
    return tokenizer.decode(
        tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=False
    )
