"""Tokenizes a corpus: `python run_preprocess.py config/smollm/preprocess.json`."""

import logging
import sys
from collections.abc import Sequence
from pathlib import Path

if not __package__:  # run as a script, it uses the code beside it, installed or not
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from llm.arguments import manual
from llm.arguments.paths import locate
from llm.arguments.preprocess import (
    PREPROCESS_CLASSES,
    PreprocessArgument,
    TokenizerArgument,
    parse_preprocess,
)
from llm.console import run_command
from llm.errors import InputError

logger = logging.getLogger("llm.run_preprocess")  # not `__name__`, which a script loses


def run(args: PreprocessArgument, files: TokenizerArgument) -> None:
    prefixes = [locate(f"{args.output_prefix}_{key}_document") for key in args.keys]
    outputs = (Path(f"{prefix}{ending}") for prefix in prefixes for ending in (".idx", ".bin"))
    if not args.overwrite_output and (old := next(filter(Path.exists, outputs), None)):
        raise InputError(f"{old} exists. Choose another output_prefix, or set overwrite_output.")

    # These take seconds to import, so they wait until the arguments are known to be good.
    from llm.data.indexed.documents import find_corpus
    from llm.data.indexed.preprocessing import preprocess
    from llm.modeling.loading import given_tokenizer

    sources = [find_corpus(name, args.task_name) for name in args.input or ()]
    tokenizer = given_tokenizer(args.for_loading(), files)
    if not args.append_eod:
        logger.warning("Without append_eod, a model does not see where a document ends.")
    account = preprocess(sources, args, tokenizer, prefixes)
    logger.info(
        f"Done: {account.kept:,} documents and {account.tokens:,} tokens. For input_dir, give "
        f"{' or '.join(map(str, prefixes))}."
    )


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if manual.printed_help("preprocess", PREPROCESS_CLASSES, words):
        return 0
    return run_command(lambda: run(*parse_preprocess(words)))


if __name__ == "__main__":
    sys.exit(main())
