"""Writes a command's usage, its `--help`, and docs/arguments.md, all from the dataclasses."""

import dataclasses
import json
from pathlib import Path

from llm.arguments.base import rules_of
from llm.arguments.commands.table import COMMANDS
from llm.arguments.parsing.help_text import description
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
        f"{COMMANDS[name].summary}.",
        "CONFIG is a JSON, YAML or .args file, and flags override it.",
    ]
    if COMMANDS[name].classes:
        lines[-1] += " --help lists every key."
    if configs := configs_of(name):
        lines += ["", "shipped configs:", *(f"  {config}" for config in configs)]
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
            meaning = description(field).replace("|", r"\|")
            if rules_of(field).is_copy:
                shared.append(f"`{field.name}`")
            else:
                lines.append(f"| `{field.name}` | {default} | {meaning} |")
        if shared:
            lines.append(f"| {', '.join(shared)} | | The same as in fine-tuning. |")
        lines.append("")
    return "\n".join(lines)
