"""Gives each output one owner. Every command writes its result through `Output`."""

from llm.outputs.file_output import FileOutput
from llm.outputs.output import Output

__all__ = ["FileOutput", "Output"]
