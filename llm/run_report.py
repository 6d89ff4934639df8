"""Shows runs side by side: `python run_report.py FOLDER`, or `--compare RUN RUN`."""

import logging
import sys
from collections.abc import Sequence
from pathlib import Path

if not __package__:  # run as a script, it uses the code beside it, installed or not
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from llm.arguments.commands.report import parse_report
from llm.arguments.paths import resolve_path
from llm.console import command_main
from llm.outputs import Output
from llm.reporting import page, text
from llm.reporting.compare_runs import RunComparison
from llm.reporting.discovery import find_entries
from llm.reporting.tables import tables_of

logger = logging.getLogger("llm.run_report")  # not `__name__`, which a script loses


def start(words: Sequence[str]) -> None:
    args = parse_report(words)
    folders = list(map(resolve_path, args.input_dir or ()))
    if args.compare:
        comparison = RunComparison(list(map(resolve_path, args.compare)))
        print(comparison, flush=True)
        if args.tolerance is not None:
            comparison.check(args.tolerance)
            logger.info(f"The losses agree within {args.tolerance:g}.")
    elif args.output_dir:
        output = Output("report", args)
        if output.inventory.command == "sweep" and all(map(output.path.samefile, folders)):
            output.command = "sweep"  # this refreshes the sweep's own report
        with output.claimed(resumes=True):
            report(folders, output)
    else:
        report(folders)


def report(folders: Sequence[Path], output: Output | None = None) -> None:
    tables = tables_of(find_entries(folders))
    print(markdown := text.markdown(tables), flush=True)
    if output:
        files = {"report.md": markdown, "report.html": page.html(tables), **text.csv_files(tables)}
        with output.writing(keeps_earlier=True) as staged:
            for name, content in files.items():
                (staged / name).write_bytes(content.encode(errors="replace"))
        logger.info(f"The page is {output.path / 'report.html'}.")


main = command_main("report", start)

if __name__ == "__main__":
    sys.exit(main())
