"""The argument dataclasses. Importing them loads neither torch nor transformers."""

from llm.arguments.data import DataArgument
from llm.arguments.generate import GenerateArgument
from llm.arguments.inference import InferenceArgument
from llm.arguments.model import ModelArgument
from llm.arguments.quant import QuantArgument
from llm.arguments.tasks import TaskArgument
from llm.arguments.training import TrainingArguments

__all__ = [
    "DataArgument",
    "GenerateArgument",
    "InferenceArgument",
    "ModelArgument",
    "QuantArgument",
    "TaskArgument",
    "TrainingArguments",
]
