"""What the engine is asked for, what it returns, and its record of a request in between."""

import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from llm.arguments import GenerateArgument
from llm.errors import Faults, ScullerError

TokenIds = NDArray[np.int32]
# Rows of the KV cache, one for each token.
Slots = NDArray[np.int64]
# The adapters that are turned on. For the base model, there are none.
AdapterNames = tuple[str, ...]

# The value of `SamplingParams.adapter` that turns all adapters off.
BASE_MODEL = "__base__"


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """One request's settings."""

    # It may be 0, for a request that wants only `prompt_logprobs`.
    max_new_tokens: int = 512
    # 0 is greedy decoding.
    temperature: float = 1.0
    # 0 allows all tokens.
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    # None is the model's own setting.
    repetition_penalty: float | None = None
    # These three are as in OpenAI's API. The penalties count only the reply's tokens.
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    # It alone decides the request's random draws. With None, they differ each time.
    seed: int | tuple[int, ...] | None = None
    stop_strings: Sequence[str] = ()
    # In place of the tokenizer's. Those of the model's generation config always count.
    end_tokens: Collection[int] | None = None
    ignore_eos: bool = False
    # At most one of these three gives the reply's form. `grammar` is in llguidance's Lark syntax.
    json_schema: dict[str, Any] | None = None
    grammar: str | None = None
    labels: Sequence[str] | None = None
    # Each asks for the tokens' log-probabilities, with this many of the most likely alternatives.
    # They are the model's own, before any temperature, penalty or schema.
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    # Asks for `Reply.sampling_logprobs`.
    sampling_logprobs: bool = False
    # An adapter's name, or `BASE_MODEL`. None is the model as it is, with its active adapter.
    adapter: str | None = None
    # Whether the reply's text has its special tokens. It never has the end token.
    keep_special_tokens: bool = False
    # Whether the reply continues plain text, and so keeps a leading space.
    continues_text: bool = False

    def __post_init__(self) -> None:
        Faults(self._faults()).raise_any()

    @classmethod
    def of(cls, args: GenerateArgument, **changes: Any) -> Self:
        settings: dict[str, Any] = {
            "max_new_tokens": args.max_new_tokens or cls.max_new_tokens,
            "temperature": 0.0 if args.is_greedy else float(args.temperature),
            "top_k": args.top_k,
            "top_p": args.top_p,
            "repetition_penalty": args.repetition_penalty,
            "seed": args.seed,
            "stop_strings": args.stop_strings or (),
            "json_schema": args.json_schema,
            "labels": args.labels,
            "logprobs": args.top_logprobs if args.logprobs else None,
        }
        return cls(**settings | changes)

    @property
    def is_greedy(self) -> bool:
        return self.top_k == 1 or self.temperature == 0

    def _faults(self) -> Iterator[str]:
        for name in ("max_new_tokens", "temperature", "top_k", "logprobs", "prompt_logprobs"):
            if not 0 <= (getattr(self, name) or 0) < math.inf:
                yield f"{name} must be 0 or more."
        if not 0 < self.top_p <= 1:
            yield "top_p must be above 0, and at most 1."
        if not 0 <= self.min_p <= 1:
            yield "min_p must be between 0 and 1."
        if self.repetition_penalty is not None and not 0 < self.repetition_penalty < math.inf:
            yield "repetition_penalty must be above 0."
        offsets = (self.presence_penalty, self.frequency_penalty, *(self.logit_bias or {}).values())
        if not all(map(math.isfinite, offsets)):
            yield "presence_penalty, frequency_penalty and logit_bias must be finite."
        if min(self.seed if isinstance(self.seed, tuple) else [self.seed or 0], default=0) < 0:
            yield "seed must be 0 or more."
        if isinstance(self.stop_strings, str) or "" in self.stop_strings:
            yield "stop_strings must be a list of strings, none of them empty."
        if sum(form is not None for form in (self.json_schema, self.grammar, self.labels)) > 1:
            yield "Set only one of json_schema, grammar and labels."
        if self.labels is not None:
            if len(self.labels) < 2:
                yield "labels needs two or more labels."
            if self.sampling_logprobs or (self.logprobs, self.prompt_logprobs) != (None, None):
                yield "labels gives each label's probability, and no logprobs. Set only one."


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
    # With `sampling_logprobs`: the log-probability of each of `tokens` under the temperature,
    # penalties and schema, before `top_k`, `top_p` and `min_p`.
    sampling_logprobs: list[float] | None = None


class TokenLogprob(NamedTuple):
    token: int
    logprob: float
    # The most likely tokens at its position, with their log-probabilities.
    top: list[tuple[int, float]]


@dataclass
class StepOutput:
    """What one step added to one request."""

    id: Any
    tokens: list[int] = field(default_factory=list)
    # The pieces of all steps add up to `reply.text`.
    text: str = ""
    logprobs: list[TokenLogprob] = field(default_factory=list)
    # Only in a request's first output. The first token has none, since nothing predicts it.
    prompt_logprobs: list[TokenLogprob | None] | None = None
    # How many of the prompt's tokens came from the KV cache.
    cached_tokens: int = 0
    # A request's last output has one of these two.
    reply: Reply | None = None
    error: ScullerError | None = None

    @property
    def finished(self) -> bool:
        return self.reply is not None or self.error is not None


@dataclass(eq=False)
class Request:
    """A prompt and its reply so far, with their place in the KV cache."""

    id: Hashable
    prompt: TokenIds
    params: SamplingParams
    adapters: AdapterNames
    # `params.max_new_tokens`, or less if the context ends sooner.
    max_new_tokens: int
    tokens: list[int] = field(default_factory=list)
    # Those of the prompt's second token onward, as far as they are known.
    prompt_logprobs: list[TokenLogprob] = field(default_factory=list)
    # The tokens that the model has read so far, or reads in the pass that is being run.
    slots: Slots = field(default_factory=lambda: np.empty(0, np.int64))
    # The state of each convolution and scan after those tokens. A pass replaces it as a whole.
    recurrent_states: Mapping[Hashable, Tensor] = field(default_factory=dict)
    # The lengths ahead at which other prompts branch off, so a recurrent state is worth keeping.
    branch_points: list[int] = field(default_factory=list)
    cached_tokens: int = 0
    may_reuse_prefix: bool = True

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens)

    @property
    def lacks_prompt_logprobs(self) -> bool:
        is_wanted = self.params.prompt_logprobs is not None
        return is_wanted and len(self.prompt_logprobs) < len(self.prompt) - 1

    def token_range(self, start: int, end: int) -> TokenIds:
        """A part of the prompt and the reply together."""
        first, last = (max(index - len(self.prompt), 0) for index in (start, end))
        return np.concatenate([self.prompt[start:end], np.array(self.tokens[first:last], np.int32)])


class Chunk(NamedTuple):
    """The tokens of one request that a forward pass computes. In decoding, that is one token."""

    request: Request
    start: int
    end: int

    @property
    def length(self) -> int:
        return self.end - self.start
