"""Gets the model's answers: shared among the ranks, and from a journal where it has them."""

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, field
from typing import Any

from tqdm import tqdm

from llm.arguments import GenerateArgument
from llm.data.chat.encoder import Tokens
from llm.evaluation.benchmarks.loading import digest
from llm.inference.decoding import Request, Sampler
from llm.inference.engine import Engine, NotFiniteError, Usage
from llm.inference.generation import generate
from llm.inference.scoring import ScoringRequest, score_continuations
from llm.outputs.journal import Journal
from llm.parallel.ranks import Ranks


class EvaluationInterruptedError(Exception):
    """An engine's heartbeat raises it on one rank, and `InferenceRunner` then on all."""


@dataclass
class InferenceRunner:
    engine: Engine
    tokenizer: Any
    ranks: Ranks | None = None
    journal: Journal | None = None
    quiet: bool = False
    # How many came from the journal.
    resumed: int = 0
    _bar: Any = field(default=None, init=False)

    def counting(self, title: str, total: int) -> Any:
        """The progress bar for the answers that follow, as a context."""
        is_off = self.quiet or bool(self.ranks and self.ranks.rank)
        self._bar = tqdm(desc=title, total=total, leave=False, disable=is_off)
        return self._bar

    def scores(self, asked: Sequence[ScoringRequest]) -> list[list[float]]:
        def work(numbers: list[int], done: Callable[[int, Any], None]) -> None:
            some = [asked[number] for number in numbers]
            score_continuations(
                self.engine, some, lambda index, scores: done(numbers[index], scores)
            )

        return self._collect(asked, work)

    def texts(self, asked: Sequence[tuple[Tokens, int]], args: GenerateArgument) -> list[Any]:
        """For each prompt and the room for its reply: the text, and why it ended."""

        def work(numbers: list[int], done: Callable[[int, Any], None]) -> None:
            drafts = [Request(n, self.engine.row(asked[n][0]), asked[n][1]) for n in numbers]
            decoding = Sampler(self.engine.runner.model, self.tokenizer, args)
            generate(self.engine, decoding, drafts, lambda n, r: done(n, [r.text, r.finish_reason]))

        return self._collect(asked, work)

    def usage(self) -> dict[str, float]:
        """Of all ranks together, which work at the same time."""
        each = self.ranks.gather(self.engine.usage) if self.ranks else [self.engine.usage]
        *tokens, seconds = zip(*map(astuple, each), strict=True)
        whole = Usage(*map(sum, tokens), max(seconds))  # type: ignore[call-arg]
        return whole.summary() | {"resumed_answers": self.resumed}

    def _collect(self, asked: Sequence[Any], work: Callable[..., None]) -> list[Any]:
        journal, ranks = self.journal, self.ranks
        keys = [digest(repr(each)) for each in asked] if journal else []
        known = journal.answers if journal else {}
        found = {number: known[key] for number, key in enumerate(keys) if key in known}
        self.resumed += len(found)
        self._bar.update(len(found))
        rank, size = (ranks.rank, ranks.size) if ranks else (0, 1)

        def done(number: int, answer: Any) -> None:
            found[number] = answer
            self._bar.update(size)
            if journal and not rank:
                journal.add(keys[number], answer)

        is_finite = True
        try:
            work([number for number in range(len(asked)) if number not in found][rank::size], done)
        except (EvaluationInterruptedError, NotFiniteError) as error:  # all ranks must hear of it
            is_finite = isinstance(error, EvaluationInterruptedError)
        for part, was_finite in ranks.gather((found, is_finite)) if ranks else ():
            for number in part.keys() - found.keys() if journal and not rank else ():
                journal.add(keys[number], part[number])  # type: ignore[union-attr]
            found, is_finite = found | part, is_finite and was_finite
        if not is_finite:
            raise NotFiniteError
        if len(found) < len(asked):
            raise EvaluationInterruptedError
        return [found[number] for number in range(len(asked))]
