"""From a user's files to batches.

`sources/` finds the files, `formats/` reads their rows, `schemas/` turns a row into a conversation,
`chat/` tokenizes and labels it, and `batching/` builds the steps. `splits.py` runs the first four,
through the token cache or as a stream. `indexed/` is the separate path for pre-training corpora.
"""

from llm.data.examples import Examples
from llm.data.splits import load_splits

__all__ = ["Examples", "load_splits"]
