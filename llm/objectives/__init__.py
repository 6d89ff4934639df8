"""What a run minimizes. `llm/arguments/stages.py` says which objective each `stage` selects."""

from llm.objectives.base import Objective, Workers
from llm.objectives.outputs import Outputs

__all__ = ["Objective", "Outputs", "Workers"]
