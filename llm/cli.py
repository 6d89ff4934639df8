"""`sculler NAME ...` calls `main` of `llm/run_NAME.py`."""

import importlib
import sys
from collections.abc import Sequence

from llm import __version__
from llm.arguments.commands.table import COMMANDS
from llm.arguments.parsing.credentials import token_flags_from_env
from llm.display import sanitized


def main(argv: Sequence[str] | None = None) -> int:
    name, *rest = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in COMMANDS:
        return importlib.import_module(f"llm.run_{name}").main([*rest, *token_flags_from_env()])
    if name == "--version":
        print(f"sculler {__version__}")
    elif name in ("-h", "--help"):
        print("usage: sculler COMMAND [CONFIG] [--key value ...]\n\ncommands:")
        for name, command in COMMANDS.items():
            print(f"  {name:<12}{command.summary}")
        print("\n`sculler COMMAND --help` lists a command's arguments.")
    else:
        name = sanitized(name.partition("=")[0])  # what follows may be an access token
        choices = ", ".join(COMMANDS)
        print(f"error: no command {name!r:.40}. Choose from: {choices}.", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
