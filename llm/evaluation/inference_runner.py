"""Runs an evaluation's requests: split among the ranks, and resumed from a journal."""

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, field
from typing import Any

from tqdm import tqdm

from llm.arguments import GenerateArgument
from llm.data.chat.encoder import Tokens
from llm.data.chat.prompts import Prompt
from llm.display import inner_bar_position
from llm.inference.engine import Engine
from llm.inference.executor import NotFiniteError, Usage
from llm.inference.requests import SamplingParams
from llm.inference.responder import OnDone, Responder, respond
from llm.inference.scoring import ScoringRequest, score_continuations
from llm.outputs.journal import Journal
from llm.parallel.ranks import Ranks
from llm.stored import digest


class EvaluationInterruptedError(Exception):
    """`Engine.heartbeat` raises it on one rank, and `InferenceRunner` then raises it on all."""


@dataclass
class InferenceRunner:
    """Every rank calls it with the same requests, computes a share, and gets all the results."""

    engine: Engine
    tokenizer: Any
    ranks: Ranks | None = None
    journal: Journal | None = None
    quiet: bool = False
    # How many results came from the journal.
    resumed: int = 0
    _bar: Any = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.engine.tokenizer = self.tokenizer

    def progress(self, title: str, total: int) -> Any:
        """A progress bar, as a context manager. The methods below must run inside one."""
        is_off = self.quiet or bool(self.ranks and self.ranks.rank)
        self._bar = tqdm(
            desc=title, total=total, leave=False, position=inner_bar_position(), disable=is_off
        )
        return self._bar

    def score(self, requests: Sequence[ScoringRequest]) -> list[list[float]]:
        """For each request, the log-probability of each of its continuations."""

        def compute(numbers: list[int], on_done: OnDone) -> None:
            ours = [requests[number] for number in numbers]
            score_continuations(self.engine, ours, lambda n, scores: on_done(numbers[n], scores))

        return self._run(requests, compute)

    def generate(self, prompts: Sequence[tuple[Tokens, int]], args: GenerateArgument) -> list[Any]:
        """Takes (prompt, max_new_tokens) pairs, and returns [text, finish_reason] for each."""

        def compute(numbers: list[int], on_done: OnDone) -> None:
            requests = [
                (n, tokens, SamplingParams.of(args, max_new_tokens=limit, seed=(args.seed, n)))
                for n in numbers
                for tokens, limit in [prompts[n]]
            ]
            respond(self.engine, requests, lambda n, r: on_done(n, [r.text, r.finish_reason]))

        return self._run(prompts, compute)

    def respond(
        self, prompts: Sequence[Prompt], limits: Sequence[int], args: GenerateArgument
    ) -> list[dict[str, Any]]:
        """Replies as the generate command does. `limits` has each prompt's max_new_tokens.

        Returns each reply's `text`, `finish_reason` and `label_probabilities`.
        """

        def compute(numbers: list[int], on_done: OnDone) -> None:
            responder = Responder(self.engine, args)
            requests = [responder.request(n, prompts[n], limits[n]) for n in numbers]
            keys = ("text", "finish_reason", "label_probabilities")
            respond(
                self.engine, requests, lambda n, r: on_done(n, {k: getattr(r, k) for k in keys})
            )

        settings = digest(repr(args))
        requests = [(p.tokens, limit, settings) for p, limit in zip(prompts, limits, strict=True)]
        return self._run(requests, compute)

    def usage(self) -> dict[str, float]:
        """The tokens of all ranks together, over the time that the slowest one took."""
        each = self.ranks.gather(self.engine.usage) if self.ranks else [self.engine.usage]
        *tokens, seconds = zip(*map(astuple, each), strict=True)
        total = Usage(*map(sum, tokens), max(seconds))  # type: ignore[call-arg]
        return total.summary() | {"resumed_answers": self.resumed}

    def _run(self, requests: Sequence[Any], compute: Callable[..., None]) -> list[Any]:
        rank, size = (self.ranks.rank, self.ranks.size) if self.ranks else (0, 1)
        keys = [_journal_key(request) for request in requests] if self.journal else []
        if self.ranks and size > 1:
            checksum = digest(str(keys or [_journal_key(request) for request in requests]))
            self.ranks.check_agreement({"the questions' checksum": checksum})
        known = self.journal.answers if self.journal else {}
        results = {number: known[key] for number, key in enumerate(keys) if key in known}
        self.resumed += len(results)
        self._bar.update(len(results))

        def keep(number: int, result: Any) -> None:
            results[number] = result
            self._bar.update()
            if self.journal and rank == 0:
                self.journal.add(keys[number], result)

        is_finite = True
        try:
            compute([n for n in range(len(requests)) if n not in results][rank::size], keep)
        except (EvaluationInterruptedError, NotFiniteError) as error:  # all ranks must hear of it
            is_finite = not isinstance(error, NotFiniteError)
        shares = self.ranks.gather((results, is_finite)) if self.ranks else [(results, is_finite)]
        for theirs, _ in shares:
            for number in theirs.keys() - results.keys():
                keep(number, theirs[number])
        if not all(was_finite for _, was_finite in shares):
            raise NotFiniteError
        if len(results) < len(requests):
            raise EvaluationInterruptedError
        return [results[number] for number in range(len(requests))]


def _journal_key(request: ScoringRequest | tuple[Any, ...]) -> str:
    """Stored journals hold these hashes, so the hashed text must never change."""
    if isinstance(request, ScoringRequest):
        return digest(f"Choices(prompt={request.prompt}, continuations={request.continuations})")
    return digest(repr(request))
