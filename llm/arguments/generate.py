"""How to sample text."""

from collections.abc import Iterator
from dataclasses import dataclass, fields

from llm.arguments import limits
from llm.arguments.base import Arguments, UnusedReasons, option
from llm.arguments.json_schema import read_json_schema
from llm.arguments.parsing.values import JsonObject

# What only `generate` has a place for in its output.
DETAIL_FIELDS = ("logprobs", "top_logprobs", "num_return_sequences")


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
    labels: list[str] | None = option(
        None, "Reply with the most likely of these labels, and give each label's probability."
    )
    json_schema: JsonObject | None = option(
        None,
        "Reply only with JSON that fits this schema. Give the schema, or the path of its file.",
        parse=read_json_schema,
    )
    logprobs: bool = option(False, "Give the log-probability of each token of a reply.")
    top_logprobs: int = option(
        0,
        "Also give the N most likely tokens at each position. It implies `logprobs`.",
        at_least=0,
        at_most=100,
    )
    num_return_sequences: int = option(
        1, "The number of replies to sample for each prompt.", at_least=1, at_most=10_000
    )

    def _resolve(self) -> Iterator[str]:
        if not self.is_set("top_k") and (self.is_set("top_p") or self.is_set("temperature")):
            self.top_k = 0
        if "" in (self.stop_strings or ()):
            yield "stop_strings has an empty string, which would end every reply. Remove it."
        self.logprobs |= self.top_logprobs > 0
        if self.labels is not None and len(set(self.labels)) < max(len(self.labels), 2):
            yield "labels needs two or more different labels, as in --labels yes,no."
        if not all(label.strip() for label in self.labels or ()):
            yield "labels has an empty label. Remove it."
        if self.labels and self.json_schema is not None:
            yield "labels and json_schema are both set. Keep one."
        if self.stop_strings and self.json_schema is not None:
            yield "stop_strings could cut off the JSON, which ends by itself. Remove the key."
        if self.num_return_sequences > 1 and (self.labels or self.is_greedy):
            way_out = "Remove it" if self.labels else "Set temperature, to sample them"
            yield f"num_return_sequences would give the same reply each time. {way_out}."

    @property
    def is_greedy(self) -> bool:
        return self.top_k == 1 or self.temperature == 0

    def unused(self, generates: bool = True) -> Iterator[tuple[str, str]]:
        """`seed` is never named, because a training run has other uses for it."""
        reasons, names = UnusedReasons(), [field.name for field in fields(self)]
        reasons.unless(self.temperature, "temperature is 0", "top_p", "top_k")
        reasons.unless(self.top_k != 1, "top_k is 1", "top_p", "temperature")
        reasons.unless(
            not self.labels,
            "the reply is the most likely label",
            *(n for n in names if n != "labels"),
        )
        reasons.unless(generates, "nothing is generated", *names)
        return ((n, why) for n, why in reasons.of(self) if self.was_given(n) and n != "seed")
