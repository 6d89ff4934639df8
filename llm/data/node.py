"""Lets one rank of each node do a piece of work for the others."""

from collections.abc import Callable
from typing import Any

# The key-value store that this node's ranks share. `llm.parallel` sets it when the ranks join.
store: Any = None


def once_per_node(name: str, work: Callable[[], str]) -> str:
    """The first rank to ask under this name calls `work`, and the others wait for its result.

    The result is kept until the ranks end, so the name must have all that it depends on.
    """
    if store is None:
        return work()
    if store.add(f"claim/{name}", 1) > 1:
        return store.get(f"result/{name}").decode() or work()  # to raise the first rank's error
    result = ""
    try:
        return (result := work())
    finally:
        store.set(f"result/{name}", result)
