"""The text of `--help`, made from the dataclasses' fields."""

import dataclasses
import json
import textwrap
from collections.abc import Sequence
from dataclasses import Field
from typing import Any

from llm.arguments.base import declared_fields, default_of, rules_of


def help_text(heading: str, classes: Sequence[type]) -> str:
    lines = [heading]
    for cls in classes:
        summary = (cls.__doc__ or "").strip().partition("\n")[0]
        # A dataclass without a docstring gets its signature as one.
        is_signature = summary.startswith(f"{cls.__name__}(")
        lines += ["", cls.__name__ if is_signature else f"{cls.__name__}: {summary}"]
        for field in (field for field in dataclasses.fields(cls) if field.init):
            if (default := default_of(field)) is dataclasses.MISSING:
                lines.append(f"  --{field.name} (required)")
            else:
                lines.append(f"  --{field.name} (default: {json.dumps(default, default=str)})")
            if text := description(declared_fields(cls)[field.name]):
                lines.append(textwrap.indent(textwrap.fill(text, 90), " " * 6))
    return "\n".join(lines)


def description(field: Field[Any]) -> str:
    sentences = [field.metadata.get("help", "")]
    if choices := ", ".join(f"`{choice}`" for choice in field.metadata.get("choices", ())):
        sentences.append(f"Choices: {choices}.")
    if (most := rules_of(field).bounds.get("at_most")) is not None:
        sentences.append(f"At most {most:,}.")
    return " ".join(sentences).strip()
