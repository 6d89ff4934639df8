"""Saves each answer of an unfinished job under a hash of its question, so the job can resume."""

import io
import json
from collections.abc import MutableMapping
from contextlib import suppress
from typing import Any

from llm.errors import InputError
from llm.outputs.output import Output
from llm.outputs.spool import SpooledDict

VERSION = 1


class Journal:
    """A hidden file next to the output. To remove it with the result, pass `name` to `writing`."""

    def __init__(self, output: Output, model: dict[str, Any], spools: bool = False) -> None:
        """`model` is all that an answer depends on, besides its question.

        With `spools`, the earlier answers are not held in memory.
        """
        self.output, self.path = output, output.hidden("answers.jsonl")
        self.name, self.heading = self.path.name, {"version": VERSION, "model": model}
        # The answers from earlier launches of this job.
        self.answers: MutableMapping[str, Any] = SpooledDict() if spools else {}
        self._has_added = False
        with self.path.open("rb") if self.path.exists() else io.BytesIO() as file:
            heading = file.readline().removesuffix(b"\n")
            for line in file:
                with suppress(ValueError, TypeError):  # a kill may have cut a line short
                    key, answer = json.loads(line)
                    self.answers[key] = answer
        if heading != json.dumps(self.heading).encode():
            self.start_anew("with other weights or settings")

    def start_anew(self, difference: str) -> None:
        """The answers so far are another job's, so only the overwrite flag may drop them."""
        output = self.output
        if self.answers and not output.overwrite:
            raise InputError(
                f"{output.path} holds an unfinished run of `sculler {output.command}` "
                f"{difference}. Choose another {output.key}, or set {output.overwrite_key}."
            )
        self.answers = {}

    def add(self, key: str, answer: Any) -> None:
        appends = self.answers or self._has_added
        start = "" if appends else json.dumps(self.heading)
        with self.path.open("a" if appends else "w", encoding="utf-8") as file:
            file.write(f"{start}\n{json.dumps([key, answer])}")
        self._has_added = True
