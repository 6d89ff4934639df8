"""Converts a model's layout: `python run_convert.py --model_name_or_path IN --output_dir OUT`."""

import logging
import sys
from collections.abc import Sequence
from pathlib import Path

if not __package__:  # run as a script, it uses the code beside it, installed or not
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from llm.arguments.commands import manual
from llm.arguments.commands.convert import CONVERT_CLASSES, ConvertArgument, parse_convert
from llm.arguments.commands.preprocess import TokenizerArgument
from llm.console import return_freed_memory, run_command
from llm.outputs import Output
from llm.reporting import record

logger = logging.getLogger("llm.run_convert")  # not `__name__`, which a script loses


def start(args: ConvertArgument, files: TokenizerArgument) -> None:
    with (output := Output("convert", args, files)).claimed():
        convert(args, files, output)


def convert(args: ConvertArgument, files: TokenizerArgument, output: Output) -> None:
    # These take seconds to import, so they wait until the arguments are known to be good.
    from llm.checkpoint.converting import Converter

    started, converter = record.now(), Converter(args, files)
    with output.writing(finished=True) as staged:
        name = output.path.absolute().name
        content = record.record_header("convert", name, None, "finished", started) | {
            "trained": False,
            "arguments": args.to_dict() | files.to_dict() | {"saver": converter.saver},
            "fallbacks": converter.fallbacks,
            "results": {"files": converter.write(staged)},
        }
        (staged / record.NAME).write_text(record.to_json(content), "utf-8")
    logger.info(f"Converted from {converter.layout} to {converter.saver}, in {output.path}.")


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if manual.printed_help("convert", CONVERT_CLASSES, words):
        return 0
    return_freed_memory()
    return run_command(lambda: start(*parse_convert(words)))


if __name__ == "__main__":
    sys.exit(main())
