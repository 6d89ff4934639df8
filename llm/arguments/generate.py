"""How to sample text."""

from collections.abc import Iterator
from dataclasses import dataclass, fields

from llm.arguments import limits
from llm.arguments.base import Arguments, UnusedReasons, option


@dataclass(kw_only=True)
class GenerateArgument(Arguments):
    """How each token is chosen, and where a reply ends."""

    top_k: int = option(
        1,
        "Sample among the K most likely tokens. 1 is greedy decoding, and 0 allows all tokens. The "
        "default becomes 0 when `top_p` or `temperature` is set.",
        at_least=0,
    )
    top_p: float = option(
        1.0,
        "Nucleus sampling: sample among the most likely tokens whose probabilities add up to this.",
        above=0,
        at_most=1,
    )
    temperature: float = option(1.0, "The sampling temperature. 0 is greedy decoding.", at_least=0)
    repetition_penalty: float | None = option(
        None,
        "Values above 1 discourage tokens that already appear in the text. If unset, the model's "
        "own setting.",
        at_least=1 / limits.MAX_FACTOR,
        at_most=limits.MAX_FACTOR,
    )
    max_new_tokens: int | None = option(
        None,
        "The maximum number of tokens in a reply. If unset, 512; during training, what "
        "`max_length` leaves after the prompt.",
        at_least=1,
    )
    stop_strings: list[str] | None = option(
        None,
        "End a reply just before any of these strings. Commas and spaces are part of the string.",
        verbatim=True,
    )
    seed: int = option(42, "The random seed for sampling.", at_least=0, below=2**32)

    def _resolve(self) -> Iterator[str]:
        if not self.is_set("top_k") and (self.is_set("top_p") or self.is_set("temperature")):
            self.top_k = 0
        if "" in (self.stop_strings or ()):
            yield "stop_strings has an empty string, which would end every reply. Remove it."

    @property
    def is_greedy(self) -> bool:
        return self.top_k == 1 or self.temperature == 0

    def unused(self, generates: bool = True) -> Iterator[tuple[str, str]]:
        """`seed` is never named, because a training run has other uses for it."""
        reasons = UnusedReasons()
        reasons.unless(self.temperature, "temperature is 0", "top_p", "top_k")
        reasons.unless(self.top_k != 1, "top_k is 1", "top_p", "temperature")
        reasons.unless(generates, "nothing is generated", *(field.name for field in fields(self)))
        return ((n, why) for n, why in reasons.of(self) if self.was_given(n) and n != "seed")
