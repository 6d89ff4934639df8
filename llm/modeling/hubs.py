"""Finds a model's or an adapter's files, here or on a hub."""

from llm.arguments.hub import HubArgument
from llm.arguments.paths import source_of


def fetch(name: str, args: HubArgument, weights: bool = True) -> str:
    """What to give `from_pretrained`: a folder, or a name on the Hugging Face hub."""
    return source_of(name)
