"""Samples replies from the model in training, on its live weights."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from llm.arguments import GenerateArgument
from llm.errors import ScullerError
from llm.evaluation.inference_runner import EvaluationInterruptedError
from llm.inference.engine import Engine, context_length
from llm.inference.requests import Reply, SamplingParams
from llm.parallel.ranks import Ranks

if TYPE_CHECKING:
    from llm.training.trainer import SFTTrainer

T = TypeVar("T")

# The first number of a seed. It keeps training's samples apart from those of evaluation.
TRAINING, EVALUATION = 0, 1


class RolloutRequest(NamedTuple):
    prompt: NDArray[np.int32]
    # With the run's seed, this decides the reply, whichever rank or batch samples it.
    seed: tuple[int, ...]
    continues_text: bool = False


@dataclass(frozen=True)
class Rollout:
    # With the end token, which `text` leaves out.
    tokens: list[int]
    text: str
    is_truncated: bool
    # The sum over its tokens, at the sampling temperature.
    logprob: float
    # `text` with its special tokens, which some models mark their reasoning with.
    marked_text: str


class RolloutSampler:
    """Every rank calls `sample`, with its own requests."""

    def __init__(self, trainer: "SFTTrainer", sampling: GenerateArgument) -> None:
        self.trainer, self.args = trainer, trainer.settings
        self.positions = context_length(trainer.model)
        # Neither the greedy default nor the model's generation_config may narrow the sampling.
        self.settings = {
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k if sampling.was_given("top_k") or sampling.top_k > 1 else 0,
            "repetition_penalty": sampling.repetition_penalty or 1.0,
            "stop_strings": sampling.stop_strings or [],
        }

    def sample(self, requests: Sequence[RolloutRequest], at_once: int = 0) -> list[Rollout]:
        trainer = self.trainer
        batch_size = self.args.rollout_batch_size or at_once or max(len(requests), 1)
        return on_every_rank(
            trainer.ranks,
            lambda: trainer.parallel.with_whole_model(lambda: self._sample(requests, batch_size)),
        )

    def _sample(self, requests: Sequence[RolloutRequest], batch_size: int) -> list[Rollout]:
        trainer = self.trainer
        # A new engine holds no keys of earlier weights, and its cache is gone before the update.
        engine = Engine(trainer.runner, batch_size, tokenizer=trainer.processing_class)
        engine.heartbeat = self._stop_on_signal
        asked = ((n, each.prompt.tolist(), self._params(each)) for n, each in enumerate(requests))
        replies = dict(engine.generate(asked))
        engine.reset_cache()
        added = trainer.processing_class.added_tokens_decoder.items()
        special = {number: token.content for number, token in added if token.special}
        return [_rollout(replies[number], special) for number in range(len(requests))]

    def _stop_on_signal(self) -> None:
        if self.trainer.stop.signal:
            raise EvaluationInterruptedError

    def _params(self, request: RolloutRequest) -> SamplingParams:
        room = self.positions - len(request.prompt)
        return SamplingParams(
            **self.settings,  # type: ignore[arg-type]
            max_new_tokens=max(min(self.args.max_completion_length, room), 1),
            seed=(self.args.seed, *request.seed),
            continues_text=request.continues_text,
            sampling_logprobs=True,
            keep_special_tokens=True,
        )


def _rollout(reply: Reply, special: Mapping[int, str]) -> Rollout:
    text = reply.text
    for token in special.keys() & set(reply.tokens):
        text = text.replace(special[token], "")
    logprob = sum(reply.sampling_logprobs or ())
    return Rollout(reply.tokens, text, reply.finish_reason == "length", logprob, reply.text)


def on_every_rank(ranks: Ranks, work: Callable[[], T]) -> T:
    """Returns this rank's result. If the work fails on any rank, all of them raise that error."""
    failure: Exception | None = None
    try:
        result = work()
    except (ScullerError, EvaluationInterruptedError) as error:
        failure = error
    if ranks.largest(failure is not None):
        raise next(filter(None, ranks.gather(failure)))
    return result
