"""Converts a model's format: `python run_convert.py --model_name_or_path IN --output_dir OUT`."""

import logging
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

if not __package__:  # run as a script, it uses the code beside it, installed or not
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from llm.arguments.commands.convert import ConvertArgument, parse_convert
from llm.arguments.commands.preprocess import TokenizerArgument
from llm.console import command_main, return_freed_memory
from llm.outputs import Output
from llm.reporting import record

logger = logging.getLogger("llm.run_convert")  # not `__name__`, which a script loses


def start(words: Sequence[str]) -> None:
    return_freed_memory()
    args, files = parse_convert(words)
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
    if converter.writer:
        logger.info(f"Give Megatron these flags: {shlex.join(converter.writer.flags(output.path))}")


main = command_main("convert", start)

if __name__ == "__main__":
    sys.exit(main())
