"""Constrained decoding: llguidance allows only the tokens that keep a reply inside a schema."""

import json
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llm.errors import InputError, ScullerError, first_line

# Enough for indented JSON. Without a limit, a small model may write only whitespace.
_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,24}"


def json_rule(schema: dict[str, Any], is_lenient: bool = False) -> str:
    """The right-hand side of a Lark rule for JSON that fits the schema.

    If it is lenient, a keyword that cannot be enforced is skipped, and is not an error.
    """
    options = {"x-guidance": {"whitespace_pattern": _WHITESPACE, "lenient": is_lenient}}
    return f"%json {json.dumps(options | schema)}"


def schema_grammar(schema: dict[str, Any]) -> str:
    """Translates a JSON schema for llguidance, and refuses one that it cannot enforce."""
    from llguidance import LLMatcher

    # In some templates and vocabularies, a reply's first token starts with a space.
    grammar = f'start: " "? value\nvalue: {json_rule(schema)}'
    is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if is_error or messages:  # a warning means that a rule would not be enforced
        raise InputError(
            f"json_schema cannot be enforced: {messages[0].splitlines()[0]:.200}. Fix or remove "
            "that part of the schema."
        )
    return grammar


def grammar_vocabulary(tokenizer: Any, end_tokens: Collection[int], vocab_size: int) -> Any:
    """The tokenizer as llguidance needs it. Building it is slow, so callers keep it."""
    from llguidance import hf

    try:
        return hf.from_tokenizer(tokenizer, max(vocab_size, len(tokenizer)), sorted(end_tokens))
    except ValueError as error:
        raise InputError(
            f"json_schema does not work with this tokenizer: {first_line(error):.200}. Remove "
            "the key, and check the replies with the json metric."
        ) from None


class GrammarMatcher:
    """Follows one reply's tokens through a grammar."""

    def __init__(self, vocabulary: Any, grammar: str) -> None:
        from llguidance import LLMatcher

        self._matcher = LLMatcher(vocabulary, grammar, log_level=0)
        if self._matcher.is_error():
            raise InputError(f"The grammar cannot be enforced: {self._error()}. Fix it.")

    def consume(self, token: int) -> None:
        self._matcher.consume_token(token)

    def ruled_out(self, vocab_size: int) -> Tensor:
        """[vocabulary]: whether each token would break the grammar."""
        bias = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        if self._matcher.is_error():
            raise ScullerError(
                f"A reply cannot follow json_schema: {self._error()}. Simplify the schema."
            )
        return torch.from_numpy(bias[:vocab_size] == 0)

    def _error(self) -> str:
        return self._matcher.get_error().splitlines()[0][:200]
