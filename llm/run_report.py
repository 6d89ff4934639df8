"""Shows runs side by side: `python run_report.py FOLDER`, or `--compare RUN RUN`."""

import logging
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

if not __package__:  # run as a script, it uses the code beside it, installed or not
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from llm.arguments.commands.report import ReportArgument, parse_report
from llm.arguments.paths import resolve_path
from llm.console import command_main
from llm.errors import InputError
from llm.outputs import Output
from llm.outputs.inventory import REPORT_FILES
from llm.outputs.row_files import Row, csv_text
from llm.reporting import page, text
from llm.reporting.compare_predictions import PredictionComparison, predictions_file
from llm.reporting.compare_runs import RunComparison, is_training_run
from llm.reporting.discovery import find_entries
from llm.reporting.markdown import escaped
from llm.reporting.tables import tables_of
from llm.reporting.task_page import task_section
from llm.reporting.task_tables import markdown_tables

logger = logging.getLogger("llm.run_report")  # not `__name__`, which a script loses

_WRONG_ROWS, _CHANGED_ROWS = "wrong_rows.csv", "changed_rows.csv"


def start(words: Sequence[str]) -> None:
    args = parse_report(words)
    folders = list(map(resolve_path, args.input_dir or ()))
    output = Output("report", args) if args.output_dir else None
    is_sweep = output and folders and output.inventory.command == "sweep"
    if output and is_sweep and all(map(output.path.samefile, folders)):
        output.command = "sweep"  # this refreshes the sweep's own report
    with output.claimed(resumes=True) if output else nullcontext():
        if args.compare:
            compare(args, output)
        else:
            report(folders, output)


def report(folders: Sequence[Path], output: Output | None = None) -> None:
    entries = find_entries(folders)
    tables, details = tables_of(entries), [each for entry in entries for each in entry.details]
    markdown = text.markdown(tables)
    for each in details:
        markdown += f"\n## {escaped(each.title)}\n\n{markdown_tables(each.tables)}\n"
    print(markdown, flush=True)
    if not output:
        return
    files, sections = text.csv_files(tables), []
    wrong_rows: list[Row] = []
    for each in details:
        rows = each.wrong_rows()
        sections.append(task_section(each.title, each.tables, "Wrong rows", rows))
        wrong_rows += ({"run": each.title, **row} for row in rows)
    if wrong_rows:
        files[_WRONG_ROWS] = csv_text(wrong_rows)
    write(output, files | {"report.md": markdown, "report.html": page.html(tables, sections)})


def compare(args: ReportArgument, output: Output | None) -> None:
    """Compares training runs by their losses, and whatever has predictions row by row."""
    paths = list(map(resolve_path, args.compare or ()))
    files = [file for file in map(predictions_file, paths) if file]
    if len(files) < len(paths):
        files = []
    runs = None
    if not files or args.tolerance is not None or all(map(is_training_run, paths)):
        runs = RunComparison(paths)
    comparisons = []
    for file in files[1:]:
        try:
            comparisons.append(PredictionComparison(files[0], file))
        except InputError as error:
            if not runs:
                raise
            logger.warning(f"The predictions are not compared. {error}")
    markdown = "\n\n".join(map(str, filter(None, [runs, *comparisons])))
    print(markdown, flush=True)
    if output:
        contents, sections = {"report.md": f"{markdown}\n"}, []
        changed: list[Row] = []
        for each in comparisons:
            rows = each.changed_rows()
            sections.append(task_section(each.title, each.tables(), "Rows that changed", rows))
            changed += ({"comparison": each.title, **row} for row in rows)
        if sections:
            contents["report.html"] = page.html([], sections)
        if changed:
            contents[_CHANGED_ROWS] = csv_text(changed)
        write(output, contents)
    if runs and args.tolerance is not None:
        runs.check(args.tolerance)
        logger.info(f"The losses agree within {args.tolerance:g}.")


def write(output: Output, files: dict[str, str]) -> None:
    """Replaces an earlier report, and keeps any other file, such as a sweep's."""
    outdated = output.inventory.files & {*REPORT_FILES, _WRONG_ROWS, _CHANGED_ROWS} - files.keys()
    with output.writing(remove=outdated, keeps_earlier=True) as staged:
        for name, content in files.items():
            (staged / name).write_bytes(content.encode(errors="replace"))
    main_file = "report.html" if "report.html" in files else "report.md"
    logger.info(f"The page is {output.path / main_file}.")


main = command_main("report", start)

if __name__ == "__main__":
    sys.exit(main())
