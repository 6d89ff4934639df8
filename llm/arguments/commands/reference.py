"""The text of docs/arguments.md."""

from llm.arguments.commands.convert import CONVERT_CLASSES
from llm.arguments.commands.evaluate import EVAL_CLASSES
from llm.arguments.commands.finetune import FINETUNE_CLASSES
from llm.arguments.commands.manual import Classes, reference_tables
from llm.arguments.commands.merge import MergeArgument
from llm.arguments.commands.preprocess import PREPROCESS_CLASSES
from llm.arguments.commands.pretrain import PRETRAIN_CLASSES
from llm.arguments.commands.report import SummaryArgument
from llm.arguments.commands.sweep import SweepArgument
from llm.arguments.inference import GENERATE_CLASSES

COMMANDS: dict[str, Classes] = {
    "finetune": FINETUNE_CLASSES,
    "quant": FINETUNE_CLASSES,
    "merge": (MergeArgument,),
    "generate": GENERATE_CLASSES,
    "eval": EVAL_CLASSES,
    "preprocess": PREPROCESS_CLASSES,
    "pretrain": PRETRAIN_CLASSES,
    "convert": CONVERT_CLASSES,
    "sweep": (SweepArgument,),
    "report": (SummaryArgument,),
}


def reference() -> str:
    return (
        "# Arguments\n\nAll commands' keys. [Fine-tuning](finetuning.md) shows how to set them.\n"
        "[Limits](limits.md) has the bounds that all numbers share.\n"
        "`make docs` writes this page from the dataclasses in `llm.arguments`.\n\n"
        + reference_tables(COMMANDS)
    )
