"""Converts a model's layout: `python run_convert.py --model_name_or_path IN --output_dir OUT`."""

import logging
import sys
from collections.abc import Sequence
from pathlib import Path

if not __package__:  # run as a script, it uses the code beside it, installed or not
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from llm.arguments import manual
from llm.arguments.convert import CONVERT_CLASSES, ConvertArgument, parse_convert
from llm.arguments.preprocess import TokenizerArgument
from llm.console import return_freed_memory, run_command
from llm.reporting import record

logger = logging.getLogger("llm.run_convert")  # not `__name__`, which a script loses


def convert(args: ConvertArgument, files: TokenizerArgument) -> None:
    # These take seconds to import, so they wait until the arguments are known to be good.
    from llm.checkpoint.converting import Converter
    from llm.training.resuming import check_free, output_folder

    started, folder = record.now(), output_folder(args)
    check_free(folder, [args], args.overwrite_output_dir)
    converter = Converter(args, files, folder.path)
    with folder.locked(), folder.adding(replace_all_but=()) as staged:
        name = folder.path.absolute().name
        content = record.heading("convert", name, None, "finished", started) | {
            "trained": False,
            "arguments": args.to_dict() | files.to_dict() | {"saver": converter.saver},
            "fallbacks": converter.fallbacks,
            "results": {"files": converter.write(staged)},
        }
        (staged / record.NAME).write_text(record.to_json(content), "utf-8")
    logger.info(f"Converted from {converter.layout} to {converter.saver}, in {folder.path}.")


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if manual.printed_help("convert", CONVERT_CLASSES, words):
        return 0
    return_freed_memory()
    return run_command(lambda: convert(*parse_convert(words)))


if __name__ == "__main__":
    sys.exit(main())
