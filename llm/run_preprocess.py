"""Tokenizes a corpus: `python run_preprocess.py config/smollm/preprocess.json`."""

import logging
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

if not __package__:  # run as a script, it uses the code beside it, installed or not
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from llm.arguments.commands.preprocess import (
    PreprocessArgument,
    TokenizerArgument,
    parse_preprocess,
)
from llm.arguments.paths import resolve_path
from llm.console import command_main
from llm.outputs import FileOutput

logger = logging.getLogger("llm.run_preprocess")  # not `__name__`, which a script loses


class IndexedOutput(FileOutput):
    key, overwrite_key = "output_prefix", "overwrite_output"

    def __init__(self, args: PreprocessArgument, files: TokenizerArgument) -> None:
        suffixes = (".bin", ".idx", ".meta")
        endings = [f"_{key}_document{suffix}" for key in args.keys for suffix in suffixes]
        path = resolve_path(args.output_prefix or "")
        super().__init__("preprocess", args, files, path=path, endings=endings)
        self.stems = [name.removesuffix(".bin") for name in self.names[:: len(suffixes)]]

    def is_ours(self, file: Path) -> bool:
        """Our files are identical to Megatron's, so any pair in its format counts as ours."""
        if file.suffix == ".meta":
            with suppress(OSError), file.open("rb") as meta:
                return b"sculler-corpus" in meta.read(32)
            return False
        with suppress(OSError), file.with_suffix(".idx").open("rb") as index:
            return index.read(7) == b"MMIDIDX"
        return False


def start(words: Sequence[str]) -> None:
    args, files = parse_preprocess(words)
    with (output := IndexedOutput(args, files)).claimed():
        # These take seconds to import, so they wait until the arguments are known to be good.
        from llm.data.indexed.documents import training_sources
        from llm.data.indexed.preprocessing import preprocess
        from llm.modeling.loading.builder import megatron_tokenizer

        sources = training_sources(args.input or (), args.task_name, args.keys)
        tokenizer = megatron_tokenizer(args.to_model_args(), files)
        if not args.append_eod:
            logger.warning("Without append_eod, a model does not see where a document ends.")
        with output.writing() as staged:
            account = preprocess(sources, args, tokenizer, [staged / stem for stem in output.stems])
    logger.info(
        f"Done: {account.kept:,} documents and {account.tokens:,} tokens. For input_dir, give "
        f"{' or '.join(str(output.folder / stem) for stem in output.stems)}."
    )


main = command_main("preprocess", start)

if __name__ == "__main__":
    sys.exit(main())
