"""Constrained decoding: llguidance allows only the tokens that keep a reply inside a schema."""

import functools
import json
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llm.errors import InputError, ScullerError, first_line

# Enough for indented JSON. Without a limit, a small model may write only whitespace.
_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,24}"
CACHED_GRAMMARS = 16


def json_rule(schema: dict[str, Any], is_lenient: bool = False) -> str:
    """The right-hand side of a Lark rule for JSON that fits the schema.

    If it is lenient, a keyword that cannot be enforced is skipped, and is not an error.
    """
    options = {"x-guidance": {"whitespace_pattern": _WHITESPACE, "lenient": is_lenient}}
    return f"%json {json.dumps(options | schema)}"


def schema_grammar(schema: dict[str, Any]) -> str:
    """Translates a JSON schema for llguidance, and refuses one that it cannot enforce."""
    # In some templates and vocabularies, a reply's first token starts with a space.
    grammar = f'start: " "? value\nvalue: {json_rule(schema)}'
    _validate(grammar)
    return grammar


@functools.lru_cache(CACHED_GRAMMARS)
def _validate(grammar: str) -> None:
    from llguidance import LLMatcher

    is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if is_error or messages:  # a warning means that a rule would not be enforced
        raise InputError(
            f"json_schema cannot be enforced: {messages[0].splitlines()[0]:.200}. Fix or remove "
            "that part of the schema."
        )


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


class Grammar:
    """A compiled grammar. Each reply starts from a copy of `start`."""

    def __init__(self, vocabulary: Any, text: str) -> None:
        self._vocabulary, self._text = vocabulary, text
        self.start = self.compile()

    def compile(self) -> Any:
        from llguidance import LLMatcher

        matcher = LLMatcher(self._vocabulary, self._text, log_level=0)
        if matcher.is_error():
            raise InputError(f"The grammar cannot be enforced: {_error(matcher)}. Fix it.")
        return matcher


class GrammarMatcher:
    """Follows one reply's tokens through a grammar."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar, self._matcher = grammar, grammar.start.deep_copy()
        self._is_copy = True
        self._tokens: list[int] = []

    def consume(self, token: int) -> None:
        self._tokens.append(token)
        self._matcher.consume_token(token)

    def ruled_out(self, vocab_size: int) -> Tensor:
        """[vocabulary]: whether each token would break the grammar."""
        bias = self._matcher.compute_logit_bias()
        if self._matcher.is_error() and self._is_copy:
            self._recompile()
            bias = self._matcher.compute_logit_bias()
        if self._matcher.is_error():
            raise ScullerError(
                f"A reply cannot follow json_schema: {_error(self._matcher)}. Simplify the schema."
            )
        return torch.from_numpy(np.frombuffer(bias, np.uint8)[:vocab_size] == 0)

    def _recompile(self) -> None:
        """Even deep copies share one lexer, so other replies may have used up its states."""
        self._grammar.start = self._grammar.compile()
        self._matcher, self._is_copy = self._grammar.compile(), False
        for token in self._tokens:
            self._matcher.consume_token(token)


def _error(matcher: Any) -> str:
    return matcher.get_error().splitlines()[0][:200]
