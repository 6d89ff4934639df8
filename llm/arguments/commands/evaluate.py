"""The eval command's arguments."""

import dataclasses
from collections.abc import Sequence

from llm.arguments.base import option, same_as
from llm.arguments.inference import InferenceArgument
from llm.arguments.launch import LaunchArgument
from llm.arguments.metrics import CUSTOM_TASK
from llm.arguments.parsing.parser import parsing, required
from llm.arguments.tasks import TaskArgument
from llm.arguments.training import TrainingArguments


@dataclasses.dataclass(kw_only=True)
class EvalOutputArgument(LaunchArgument):
    """Where the results go, and the processes that share the questions."""

    output_dir: str | None = option(None, "The folder for scores and predictions. Required.")
    overwrite_output_dir: bool = option(False, "Replace an earlier evaluation in `output_dir`.")
    run_name: str | None = same_as(TrainingArguments, "run_name")
    run_group: str | None = same_as(TrainingArguments, "run_group")


EVAL_CLASSES = (InferenceArgument, TaskArgument, EvalOutputArgument)


def parse_eval(argv: Sequence[str]) -> tuple[InferenceArgument, TaskArgument, EvalOutputArgument]:
    with parsing(EVAL_CLASSES, argv) as ((model, tasks, output), faults, rejected):
        faults += model.faults(rejected, output or LaunchArgument()) if model else ()
        if tasks and not (tasks.task or rejected & {"task", "metrics"}):
            faults.append("task is required: a benchmark's name. For your own rows, set metrics.")
        if tasks and CUSTOM_TASK in (tasks.task or ()):
            faults += required(rejected, tasks, "data_path")
        faults += required(rejected, output, "output_dir")
    return model, tasks, output
