"""Runs the `sh` and `python` blocks of a Markdown page, as a reader would, on a tiny model.

The blocks run from top to bottom in the current folder, and the Python blocks share their
variables. A block is left out if the line before it is `<!-- not run: REASON -->`.
"""

import re
import shlex
import subprocess
from pathlib import Path

from llm import cli

MODELS = ("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct")
# The test environment has everything installed, and `make test` is what runs this.
_SKIPPED_PROGRAMS = ("pip", "make")
_BLOCK = re.compile(r"(^<!-- not run: .+? -->\n)?^```(\w*)\n((?s:.*?))^```$", re.MULTILINE)
# A here-document up to its end word, or a line with its continuations.
_COMMAND = re.compile(r"^.*<<-?\s*['\"]?(\w+)['\"]?.*\n(?:.*\n)*?\1$|^(?:.*\\\n)*.+$", re.MULTILINE)


def code_blocks(page):
    """The language and the code of each block that is to be run."""
    blocks = _BLOCK.findall(Path(page).read_text("utf-8"))
    return [(kind, code) for skip, kind, code in blocks if kind in ("sh", "python") and not skip]


def run_page(page, model_dir, flags=None, repeats=1):
    """Returns the Python blocks' variables.

    `flags` maps a command's name to flags that are added to it, to keep the test short. Each block
    runs `repeats` times before the next, as a notebook's cells may.
    """
    for name in MODELS:  # a local folder wins over the hub's model of the same name
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).symlink_to(model_dir)
    variables = {"__name__": "__main__"}
    blocks = code_blocks(page)
    assert blocks, f"{page} has no code to run."
    for kind, code in blocks:
        for _ in range(repeats):
            if kind == "python":
                exec(compile(code, f"<a block of {page}>", "exec"), variables)
            else:
                for command in _COMMAND.finditer(code):
                    _run_command(command[0], flags or {})
    return variables


def _run_command(command, flags):
    program = command.split()[0]
    if program == "sculler":  # in this process, which has done the imports
        _, verb, *words = shlex.split(command.replace("\\\n", ""), comments=True)
        status = cli.main([verb, *words, *flags.get(verb, "").split()])
        assert status == 0, command
    elif program not in _SKIPPED_PROGRAMS:
        subprocess.run(["bash", "-euc", command], check=True)
