"""The text of docs/arguments.md."""

from llm.arguments.convert import CONVERT_CLASSES
from llm.arguments.evaluate import EVAL_CLASSES
from llm.arguments.finetune import CLASSES
from llm.arguments.inference import GENERATE_CLASSES
from llm.arguments.manual import Classes, reference_tables
from llm.arguments.merge import MergeArgument
from llm.arguments.preprocess import PREPROCESS_CLASSES
from llm.arguments.pretrain import PRETRAIN_CLASSES
from llm.arguments.report import SummaryArgument
from llm.arguments.sweep import SweepArgument

COMMANDS: dict[str, Classes] = {
    "finetune": CLASSES,
    "quant": CLASSES,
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
