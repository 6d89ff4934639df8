"""Writes a command's usage, its `--help`, and docs/arguments.md, all from the dataclasses."""

import dataclasses
import json
import textwrap
from dataclasses import Field
from pathlib import Path
from typing import Any

from llm.arguments.commands.table import COMMANDS
from llm.arguments.parsing.parser import Classes
from llm.arguments.paths import shipped_configs

_INTRODUCTION = """\
# Arguments

This page lists the keys of every command. [Fine-tuning](finetuning.md) shows how to set them, and
[Limits](limits.md) has the bounds that all numbers share.
`make docs` writes this page from the dataclasses in `llm.arguments`.
"""


def configs_of(name: str) -> list[str]:
    """The shipped configs of one command. The start of a file's name tells its command."""
    owners = {
        start: owner for owner, row in COMMANDS.items() for start in (owner, *row.config_names)
    }
    return [
        config
        for config in shipped_configs()
        if owners.get(Path(config).stem.partition("_")[0], "finetune") == name
    ]


def usage(name: str) -> str:
    lines = [
        f"usage: sculler {name} CONFIG [--key value ...]",
        f"       python run_{name}.py CONFIG [--key value ...]",
        "",
        "CONFIG is a JSON, YAML or .args file, and flags override it. --help lists every key.",
        "",
        "shipped configs:",
        *(f"  {config}" for config in configs_of(name)),
    ]
    return "\n".join(lines)


def help_text(heading: str, classes: Classes) -> str:
    lines = [heading]
    for cls in classes:
        lines += ["", f"{cls.__name__}: {cls.__doc__}"]
        for field in dataclasses.fields(cls):
            lines.append(f"  --{field.name} (default: {json.dumps(field.default)})")
            lines.append(textwrap.indent(textwrap.fill(_description(field), 90), " " * 6))
    return "\n".join(lines)


def reference() -> str:
    """The text of docs/arguments.md: a table for each dataclass."""
    lines = [_INTRODUCTION]
    for cls in dict.fromkeys(cls for command in COMMANDS.values() for cls in command.classes):
        *others, last = (f"`{name}`" for name in COMMANDS if cls in COMMANDS[name].classes)
        users = f"{', '.join(others)} and {last}" if others else last
        lines += [f"## {cls.__name__}", "", f"For {users}.", ""]
        lines += ["| Key | Default | Meaning |", "|---|---|---|"]
        shared = []
        for field in dataclasses.fields(cls):
            default = "" if field.default is None else f"`{json.dumps(field.default)}`"
            description = _description(field).replace("|", r"\|")
            if "same_as" in field.metadata:
                shared.append(f"`{field.name}`")
            else:
                lines.append(f"| `{field.name}` | {default} | {description} |")
        if shared:
            lines.append(f"| {', '.join(shared)} | | The same as in fine-tuning. |")
        lines.append("")
    return "\n".join(lines)


def _description(field: Field[Any]) -> str:
    sentences = [field.metadata["help"]]
    if choices := ", ".join(f"`{choice}`" for choice in field.metadata["choices"]):
        sentences.append(f"Choices: {choices}.")
    if (most := field.metadata["bounds"].get("at_most")) is not None:
        sentences.append(f"At most {most:,}.")
    return " ".join(sentences)
