"""How to sample text."""

from collections.abc import Iterator
from dataclasses import dataclass, fields

from llm.arguments import limits
from llm.arguments.base import Arguments, option


@dataclass(kw_only=True)
class GenerateArgument(Arguments):
    """How each token is chosen, and where a reply ends."""

    top_k: int = option(
        1,
        "Sample among this many tokens: 1 is greedy, and 0 all. Unset: 0 beside `top_p` or "
        "`temperature`.",
        at_least=0,
    )
    top_p: float = option(
        1.0, "Sample among the likeliest tokens that add up to this.", above=0, at_most=1
    )
    temperature: float = option(1.0, "Divides the logits; 0 is greedy.", at_least=0)
    repetition_penalty: float | None = option(
        None,
        "Above 1, discourages tokens that are in the text. Unset: the model's own.",
        at_least=1 / limits.MAX_FACTOR,
        at_most=limits.MAX_FACTOR,
    )
    max_new_tokens: int | None = option(
        None, "The most tokens in a reply. Unset: 512; in training, by `max_length`.", at_least=1
    )
    stop_strings: list[str] | None = option(
        None, "End a reply before any of these. Commas and spaces are kept.", verbatim=True
    )
    seed: int = option(42, "Seeds the sampling.", at_least=0, below=2**32)

    def _resolve(self) -> Iterator[str]:
        if not self.is_set("top_k") and (self.is_set("top_p") or self.is_set("temperature")):
            self.top_k = 0
        if "" in (self.stop_strings or ()):
            yield "stop_strings has an empty text, which would end every reply at once. Remove it."

    @property
    def is_greedy(self) -> bool:
        return self.top_k == 1 or self.temperature == 0

    def unused(self, generates: bool = True) -> Iterator[tuple[str, str]]:
        """But for `seed`, which a training run has other uses for."""
        reasons = {}
        if not generates:
            reasons = {field.name: "nothing is generated" for field in fields(self)}
        elif self.top_k == 1:
            reasons = dict.fromkeys(("top_p", "temperature"), "top_k is 1")
        elif self.temperature == 0:
            reasons = dict.fromkeys(("top_p", "top_k"), "temperature is 0")
        for name, reason in reasons.items():
            if self.is_non_default(name) and self.was_given(name) and name != "seed":
                yield name, reason
