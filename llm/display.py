"""Prepares text for the terminal: it escapes untrusted text, hides tokens and aligns tables."""

import os
import re
import sys
from collections.abc import Sequence

# Control characters except tabs and line breaks, and those that override the text's direction.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202d\u202e]")
# Hugging Face's access tokens. No key or package name has such a long word after `hf_`.
_HUB_TOKEN = re.compile(r"hf_(?:[a-z]+_)?[A-Za-z0-9]{20,}")
_TOKEN_VARIABLES = (
    "HF_TOKEN",
    "HUGGING_FACE_HUB_TOKEN",
    "AISTUDIO_ACCESS_TOKEN",
    "SCULLER_API_KEY",
)
_SHORTEST_TOKEN = 16


def printable(text: str) -> str:
    r"""The text on one line, with each invisible character written as Python would: `\n`."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def without_escapes(text: str) -> str:
    r"""Writes each control character as Python would, such as `\x1b`."""
    return _CONTROL.sub(lambda found: printable(found[0]), text)


def sanitized(text: str) -> str:
    """Escapes control characters and masks recognizable access tokens, for a log or an error."""
    for name in _TOKEN_VARIABLES:
        if len(token := os.environ.get(name, "").strip()) >= _SHORTEST_TOKEN:
            text = text.replace(token, "***")
    return without_escapes(_HUB_TOKEN.sub("***", text))


def print_sanitized(*lines: object) -> None:
    """`print`, for lines that contain file names or other text from the user."""
    print(sanitized("\n".join(map(str, lines))), flush=True)


def inner_bar_position() -> int | None:
    """tqdm's `position` for a bar inside another. A second line would put cursor codes in a log."""
    return None if sys.stderr.isatty() else 0


def pad_cells(rows: Sequence[Sequence[str]], right: Sequence[bool]) -> list[list[str]]:
    """Pads each cell to the width of its column. `right` says which columns are right-aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    columns = list(zip(widths, right, strict=True))
    return [
        [
            cell.rjust(width) if is_right else cell.ljust(width)
            for cell, (width, is_right) in zip(row, columns, strict=True)
        ]
        for row in rows
    ]


def format_table(rows: Sequence[Sequence[str]], labels: int = 1) -> list[str]:
    """One line for each row. The first `labels` columns are left-aligned, and the rest right."""
    right = [number >= labels for number in range(len(rows[0]))]
    return ["  ".join(cells) for cells in pad_cells(rows, right)]
