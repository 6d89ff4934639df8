"""Files become conversations, conversations become examples, and examples become batches."""

from llm.data.examples import Examples
from llm.data.splits import load_splits

__all__ = ["Examples", "load_splits"]
