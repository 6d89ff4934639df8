"""Escapes text for Markdown, and lays out tables."""

import re
from collections.abc import Sequence

from llm.display import pad_cells

# An underscore inside a word means nothing to Markdown.
_SPECIAL = re.compile(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])")


def escaped(text: str) -> str:
    """Text for Markdown: on one line, with no markup and no terminal control characters."""
    return _SPECIAL.sub(r"\\\g<0>", "".join(char if char.isprintable() else " " for char in text))


def grid(header: Sequence[str], rows: Sequence[Sequence[str]], right: Sequence[bool] = ()) -> str:
    """A Markdown table of cells that are escaped already, aligned to be read as it is."""
    sides = list(right) or [False] * len(header)
    lines = pad_cells([header, ["--:" if is_right else "---" for is_right in sides], *rows], sides)
    lines[1] = [cell.replace(" ", "-") for cell in lines[1]]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
