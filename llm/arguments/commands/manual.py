"""Usage, `--help` and the reference page, all made from the dataclasses."""

import dataclasses
import json
import os
import sys
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import Field
from typing import Any

from llm.arguments.base import Arguments
from llm.arguments.paths import shipped_configs

Classes = Sequence[type[Arguments]]


def printed_help(verb: str, classes: Classes, words: Sequence[str]) -> bool:
    """Prints the usage for an empty command line, or the help for one that asks."""
    if asks := not words or bool({"-h", "--help"} & set(words)):
        try:
            print(help_text(verb, classes) if words else usage(verb), flush=True)
        except BrokenPipeError:  # a pager has seen enough; Python would try again as it exits
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return asks


def usage(verb: str) -> str:
    lines = [
        f"usage: sculler {verb} CONFIG [--key value ...]",
        f"       python run_{verb}.py CONFIG [--key value ...]",
        "",
        "CONFIG is a JSON, YAML or .args file, and flags override it. --help lists every key.",
        "",
        "shipped configs:",
        *(f"  {config}" for config in shipped_configs(verb)),
    ]
    return "\n".join(lines)


def help_text(verb: str, classes: Classes) -> str:
    lines = [usage(verb)]
    for cls in classes:
        lines += ["", f"{cls.__name__}: {cls.__doc__}"]
        for field in dataclasses.fields(cls):
            lines.append(f"  --{field.name} (default: {json.dumps(field.default)})")
            lines.append(textwrap.indent(textwrap.fill(_meaning(field), 90), " " * 6))
    return "\n".join(lines)


def reference_tables(commands: Mapping[str, Classes]) -> str:
    lines = []
    classes = list(dict.fromkeys(cls for each in commands.values() for cls in each))
    for cls in classes:
        *others, last = (f"`{verb}`" for verb in commands if cls in commands[verb])
        verbs = " and ".join(filter(None, (", ".join(others), last)))
        lines += [f"## {cls.__name__}", "", f"For {verbs}.", ""]
        lines += ["| Key | Default | Meaning |", "|---|---|---|"]
        borrowed = []
        for field in dataclasses.fields(cls):
            default = "" if field.default is None else f"`{json.dumps(field.default)}`"
            meaning = _meaning(field).replace("|", r"\|")
            if "as_in" in field.metadata:
                borrowed.append(f"`{field.name}`")
            else:
                lines.append(f"| `{field.name}` | {default} | {meaning} |")
        lines += [f"| {', '.join(borrowed)} | | As in fine-tuning. |", ""] if borrowed else [""]
    return "\n".join(lines)


def _meaning(field: Field[Any]) -> str:
    choices = ", ".join(f"`{choice}`" for choice in field.metadata["choices"])
    sentences = [field.metadata["help"]]
    if choices:
        sentences.append(f"Choices: {choices}.")
    if (most := field.metadata["bounds"].get("at_most")) is not None:
        sentences.append(f"At most {most:,}.")
    return " ".join(sentences)
