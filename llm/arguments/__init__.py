"""The argument dataclasses. Importing them loads neither torch nor transformers.

`parsing` reads config files and flags into them, `compat` translates other tools' keys first,
and `commands` holds each command's own arguments and the rules that span its classes.
"""

from llm.arguments.base import option
from llm.arguments.data import DataArgument
from llm.arguments.generate import GenerateArgument
from llm.arguments.inference import InferenceArgument
from llm.arguments.model import ModelArgument
from llm.arguments.parsing.argument_parser import ArgumentParser
from llm.arguments.quant import QuantArgument
from llm.arguments.tasks import TaskArgument
from llm.arguments.training import TrainingArguments

__all__ = [
    "ArgumentParser",
    "DataArgument",
    "GenerateArgument",
    "InferenceArgument",
    "ModelArgument",
    "QuantArgument",
    "TaskArgument",
    "TrainingArguments",
    "option",
]
