"""`finetune`, with `dpo` as the default stage: `python run_dpo.py dpo_argument.json`."""

import sys
from collections.abc import Sequence
from pathlib import Path

if not __package__:  # run as a script, it uses the code beside it, installed or not
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from llm import run_finetune
from llm.arguments.commands.finetune import FINETUNE_CLASSES
from llm.arguments.parsing.parser import fields_of, read_keys
from llm.console import command_main
from llm.errors import Faults


def start(words: Sequence[str]) -> None:
    # `finetune` reads the words again, and reports any errors in them.
    config, flags = read_keys(words, fields_of(FINETUNE_CLASSES), Faults())
    has_stage = {"stage", "rlhf_type"} & {*config, *flags}
    run_finetune.start(words if has_stage else [*words, "--stage=dpo"])


main = command_main("finetune", start)

if __name__ == "__main__":
    sys.exit(main())
