"""The report command's arguments."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from llm.arguments.base import Arguments, option
from llm.arguments.parsing.parser import parse
from llm.arguments.paths import SHIPPED_PREFIX, resolve_path
from llm.errors import Faults


@dataclass(kw_only=True)
class SummaryArgument(Arguments):
    """Tables of many runs, or a comparison of a few."""

    input_dir: list[str] | None = option(
        None, "Folders to search for records. They may come first, without a flag.", verbatim=True
    )
    output_dir: str | None = option(None, "Also write Markdown, CSV and an HTML page here.")
    compare: list[str] | None = option(
        None, "Training runs' folders or records, to compare with the first.", verbatim=True
    )
    tolerance: float | None = option(
        None, "Exit with 1 unless they compare, with losses no further apart.", at_least=0
    )

    def _resolve(self) -> Iterator[str]:
        if bool(self.input_dir) == bool(self.compare):
            yield "Give either a folder to report on, or --compare RUN RUN."
        if self.compare and len(self.compare) < 2:
            yield "compare needs two runs or more."
        if self.tolerance is not None and not self.compare:
            yield "tolerance belongs to compare. Remove it."
        if self.output_dir and self.compare:
            yield "A comparison is only printed. Remove output_dir."
        for name in (*(self.input_dir or ()), *(self.compare or ())):
            if not resolve_path(name).exists():
                yield f"{name!r}: no such folder. Paths are relative to the working directory."


def parse_report(argv: Sequence[str]) -> SummaryArgument:
    words, faults = list(argv), Faults()
    first = list(itertools.takewhile(lambda word: not word.startswith("--"), words))
    is_config = len(first) == 1 and (
        first[0].startswith(SHIPPED_PREFIX) or resolve_path(first[0]).is_file()
    )
    if first and not (is_config and resolve_path(first[0]).name != "run.json"):
        words.insert(0, "--input_dir")
    (args,), _ = parse([SummaryArgument], words, faults)
    faults.raise_any()
    return args
