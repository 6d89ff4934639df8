"""The answers that an unfinished evaluation has so far, each under a hash of what was asked."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from llm.errors import InputError

NAME, VERSION = ".sculler-answers.jsonl", 1


class Journal:
    def __init__(self, folder: Path, model: dict[str, Any], may_replace: bool) -> None:
        """`model` is all that an answer depends on, besides its question."""
        self.path = folder / NAME
        heading = {"version": VERSION, "model": model}
        lines = self.path.read_bytes().split(b"\n") if self.path.exists() else []
        entries = []
        for line in lines:
            with suppress(ValueError):  # a kill may have cut the last line short
                entries.append(json.loads(line))
        is_same = entries[:1] == [heading]
        if entries[1:] and not (is_same or may_replace):
            raise InputError(
                f"{folder} holds an unfinished evaluation of other weights, another dtype or a "
                "newer Sculler. Choose another output_dir, or set overwrite_output_dir."
            )
        self.answers: dict[str, Any] = dict(entries[1:]) if is_same else {}
        if not self.answers:
            self.path.write_text(json.dumps(heading), "utf-8")

    def add(self, key: str, answer: Any) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write("\n" + json.dumps([key, answer]))

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
