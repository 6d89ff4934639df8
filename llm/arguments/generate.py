"""How to sample text."""

from dataclasses import dataclass

from llm.arguments.base import Arguments, pending


@dataclass(kw_only=True)
class GenerateArgument(Arguments):
    """Sampling."""

    top_k: int = pending(1, "generation")
    top_p: float = pending(1.0, "generation")
