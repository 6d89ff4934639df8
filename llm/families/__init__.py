"""What Sculler knows about each model family, as plain data that every other package reads.

To add a family, add a row to `table.py`. `spec.py` explains each field.
"""

from llm.families.spec import ModelSpec
from llm.families.table import spec_of

__all__ = ["ModelSpec", "spec_of"]
