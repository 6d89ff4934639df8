"""The eval command's arguments."""

import dataclasses
from collections.abc import Sequence

from llm.arguments.base import as_in, option
from llm.arguments.inference import InferenceArgument
from llm.arguments.launch import LaunchArgument
from llm.arguments.parser import parse, required
from llm.arguments.tasks import TaskArgument
from llm.arguments.training import TrainingArguments
from llm.errors import Faults


@dataclasses.dataclass(kw_only=True)
class ReportArgument(LaunchArgument):
    """Where the results go, and the processes that share the questions."""

    output_dir: str | None = option(None, "The folder for scores and predictions. Required.")
    overwrite_output_dir: bool = option(False, "Replace an earlier evaluation.")
    run_name: str | None = as_in(TrainingArguments, "run_name")
    run_group: str | None = as_in(TrainingArguments, "run_group")


EVAL_CLASSES = (InferenceArgument, TaskArgument, ReportArgument)


def parse_eval(argv: Sequence[str]) -> tuple[InferenceArgument, TaskArgument, ReportArgument]:
    faults = Faults()
    (model, tasks, output), rejected = parse(EVAL_CLASSES, argv, faults)
    faults += model.faults(rejected, output or LaunchArgument()) if model else ()
    faults += [*required(rejected, tasks, "task"), *required(rejected, output, "output_dir")]
    faults.raise_any()
    return model, tasks, output
