"""Prints another tool's config as ours: `python run_translate.py theirs.yaml > ours.json`."""

import json
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

if not __package__:  # run as a script, it uses the code beside it, installed or not
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from llm.arguments.base import warn_unused
from llm.arguments.commands.table import COMMANDS
from llm.console import command_main

logger = logging.getLogger("llm.run_translate")  # not `__name__`, which a script loses


def start(words: Sequence[str]) -> None:
    command, given, config, secrets = COMMANDS["translate"].parse(words)
    print(json.dumps(config, indent=2), flush=True)
    warn_unused(given.ignored.items())
    if "a single process" in given.ignored.values():
        logger.info("To translate the keys for several processes, add --nproc_per_node N.")
    if secrets:
        logger.warning(f"{' and '.join(secrets)} is secret, and was left out. Pass it as a flag.")
    if given.tool:
        texts = [text for key, text in given.tool.differences.items() if config.get(key)]
        logger.info("\n  - ".join([f"What differs from {given.tool.name}:", *texts]))
    logger.info(f"Run this config with `sculler {command}`.")


main = command_main("translate", start)

if __name__ == "__main__":
    sys.exit(main())
