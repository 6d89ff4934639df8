"""The report command's arguments."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from llm.arguments.base import Arguments, option
from llm.arguments.parsing.parser import parsing
from llm.arguments.paths import SHIPPED_PREFIX, resolve_path


@dataclass(kw_only=True)
class ReportArgument(Arguments):
    """Tables of many runs, or a comparison of a few."""

    input_dir: list[str] | None = option(
        None,
        "The folders to search for runs. They can also be given first, without a flag.",
        verbatim=True,
    )
    output_dir: str | None = option(
        None, "Also write the report to this folder, as Markdown, CSV and an HTML page."
    )
    compare: list[str] | None = option(
        None,
        "Training runs or evaluations to compare with the first one, as folders, `run.json` files "
        "or predictions files.",
        verbatim=True,
    )
    tolerance: float | None = option(
        None,
        "With `compare`, exit with status 1 unless the runs are comparable and their losses differ "
        "by at most this.",
        at_least=0,
    )

    def _resolve(self) -> Iterator[str]:
        if bool(self.input_dir) == bool(self.compare):
            yield "Give either a folder to report on, or --compare RUN RUN."
        if self.compare and len(self.compare) < 2:
            yield "compare needs two runs or more."
        if self.tolerance is not None and not self.compare:
            yield "tolerance belongs to compare. Remove it."
        for name in (*(self.input_dir or ()), *(self.compare or ())):
            if not resolve_path(name).exists():
                yield f"{name!r}: no such folder. Paths are relative to the working directory."


def parse_report(argv: Sequence[str]) -> ReportArgument:
    words = list(argv)
    first = list(itertools.takewhile(lambda word: not word.startswith("--"), words))
    is_config = len(first) == 1 and (
        first[0].startswith(SHIPPED_PREFIX) or resolve_path(first[0]).is_file()
    )
    if first and not (is_config and resolve_path(first[0]).name != "run.json"):
        words.insert(0, "--input_dir")
    with parsing([ReportArgument], words) as ((args,), _, _):
        return args
