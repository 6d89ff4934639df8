"""Constrained decoding: llguidance allows only the tokens that keep a reply inside a schema."""

import json
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llm.errors import InputError, ScullerError, first_line

# Enough for indented JSON. Without a limit, a small model may write only whitespace.
_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,24}"


def schema_grammar(schema: dict[str, Any]) -> str:
    """Translates a JSON schema for llguidance, and refuses one that it cannot enforce."""
    from llguidance import LLMatcher

    options = {"x-guidance": {"whitespace_pattern": _WHITESPACE}}
    # In some templates and vocabularies, a reply's first token starts with a space.
    grammar = f'start: " "? value\nvalue: %json {json.dumps(options | schema)}'
    is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if is_error or messages:  # a warning means that a rule would not be enforced
        raise InputError(
            f"json_schema cannot be enforced: {messages[0].splitlines()[0]:.200}. Fix or remove "
            "that part of the schema."
        )
    return grammar


class SchemaConstraint:
    """Makes a matcher for each reply. A matcher follows the reply's tokens through the grammar."""

    def __init__(
        self, schema: dict[str, Any], tokenizer: Any, end_tokens: Collection[int], vocab_size: int
    ) -> None:
        from llguidance import LLMatcher, hf

        grammar = schema_grammar(schema)
        size = max(vocab_size, len(tokenizer))
        try:
            vocabulary = hf.from_tokenizer(tokenizer, size, sorted(end_tokens))
        except ValueError as error:
            raise InputError(
                f"json_schema does not work with this tokenizer: {first_line(error):.200}. Remove "
                "the key, and check the replies with the json metric."
            ) from None
        self._start = LLMatcher(vocabulary, grammar, log_level=0)

    def new_matcher(self) -> Any:
        return self._start.deep_copy()

    def mask(self, matchers: Sequence[Any], logits: Tensor) -> Tensor:
        """Returns `logits` ([replies, vocabulary]), with -inf for each token that is ruled out."""
        biases = [np.frombuffer(matcher.compute_logit_bias(), np.uint8) for matcher in matchers]
        for matcher in matchers:
            if matcher.is_error():
                raise ScullerError(
                    f"A reply cannot follow json_schema: {matcher.get_error().splitlines()[0]:.200}"
                    ". Simplify the schema."
                )
        is_ruled_out = torch.from_numpy(np.stack(biases)[:, : logits.shape[1]] == 0)
        return logits.masked_fill(is_ruled_out.to(logits.device), -torch.inf)
