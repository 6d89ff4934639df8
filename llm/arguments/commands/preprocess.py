"""The preprocess command's arguments, and the tokenizer files that Megatron's commands share."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from llm.arguments.base import Arguments, option, same_as
from llm.arguments.data import DataArgument
from llm.arguments.hub import HubArgument
from llm.arguments.model import ModelArgument
from llm.arguments.parsing.parser import parsing, required
from llm.arguments.paths import data_fault, missing_folders, resolve_path
from llm.arguments.scheduler import usable_cpus
from llm.arguments.training import TrainingArguments

NO_TOKENIZER = "Set tokenizer_name_or_path, tokenizer_model, or vocab_file and merge_file."
_FILES = ("vocab_file", "merge_file", "special_tokens_file", "tokenizer_model")


@dataclass(kw_only=True)
class TokenizerArgument(Arguments):
    """A tokenizer from plain files, in place of `tokenizer_name_or_path`."""

    vocab_file: str | None = option(
        None, "The `vocab.json` of a byte-level BPE tokenizer, such as GPT-2's or Aquila's."
    )
    merge_file: str | None = option(None, "The `merges.txt` that goes with `vocab_file`.")
    special_tokens_file: str | None = option(
        None, "The special tokens that go with `vocab_file`, one per line."
    )
    tokenizer_model: str | None = option(
        None, "A `qwen.tiktoken` file, or a Hugging Face tokenizer as a hub name or a folder."
    )
    eod_token: str | None = option(
        None,
        "The token that ends a document. If unset, the tokenizer's EOS token, or `<|endoftext|>`.",
    )

    def _resolve(self) -> Iterator[str]:
        if bool(self.vocab_file) != bool(self.merge_file):
            yield "vocab_file and merge_file go together. Set both."
        if self.special_tokens_file and not self.vocab_file:
            yield "special_tokens_file needs vocab_file and merge_file. Set those, or remove it."
        if self.vocab_file and self.tokenizer_model:
            yield "vocab_file and tokenizer_model each give a tokenizer. Keep one."

    @property
    def is_given(self) -> bool:
        return bool(self.vocab_file or self.tokenizer_model)

    def faults(self, name: str | None) -> Iterator[str]:
        """`name` is `tokenizer_name_or_path`."""
        if name and self.is_given:
            yield "tokenizer_name_or_path and the tokenizer's files are both set. Keep one."

    def missing_files(self) -> Iterator[str]:
        for name in _FILES:
            path = getattr(self, name)
            is_file = name != "tokenizer_model" or (path or "").endswith(".tiktoken")
            if path and is_file and not resolve_path(path).is_file():
                yield f"{name} = {path!r}: no such file. Paths start at the working directory."


@dataclass(kw_only=True)
class PreprocessArgument(Arguments):
    """From text to Megatron's `.bin` and `.idx`."""

    input: list[str] | None = option(
        None,
        "The text to tokenize: files, globs, folders, or a hub dataset as `owner/name`. Required.",
        verbatim=True,
    )
    output_prefix: str | None = option(
        None,
        "Where to write. Each of `json_keys` gives `PREFIX_KEY_document.bin`, `.idx` and `.meta`. "
        "Required.",
    )
    overwrite_output: bool = option(
        False, "Replace earlier output files. They are kept until the new ones are complete."
    )
    json_keys: list[str] | None = option(
        None, "The keys or columns that hold the text. If unset, `text`."
    )
    append_eod: bool = option(
        True, "End each document with `eod_token`. With Megatron's own flags the default is false."
    )
    text_documents: str | None = option(
        None,
        "What a document of a `.txt` file is: the `file`, the text between blank lines "
        "(`paragraph`), or a `line`. If unset, a paragraph, but the file if there are several of "
        "up to 1 MiB.",
        ("file", "paragraph", "line"),
    )
    workers: int | None = option(
        None, "The number of processes that tokenize. If unset, one per CPU core.", at_least=1
    )
    log_interval: int = option(0, "Log the progress every N rows. 0 logs none.", at_least=0)
    tokenizer_name_or_path: str | None = option(
        None, "A Hugging Face tokenizer, as a hub name or a folder."
    )
    task_name: str | None = same_as(DataArgument, "task_name")
    encoding: str | None = same_as(DataArgument, "encoding")
    skip_bad_rows: bool = same_as(DataArgument, "skip_bad_rows")
    already_templated: bool = option(
        False, "Tokenize text that spells a special token, such as `</s>`, as that token."
    )
    trust_remote_code: bool = same_as(ModelArgument, "trust_remote_code")
    hub_token: str | None = same_as(HubArgument, "hub_token")
    disable_tqdm: bool = same_as(TrainingArguments, "disable_tqdm")

    def _resolve(self) -> Iterator[str]:
        if len(set(self.keys)) < len(self.keys) or any(os.sep in key for key in self.keys):
            yield f"json_keys = {self.keys}: each names a file, so none may repeat or hold a slash."
        if (self.output_prefix or "").endswith(("/", os.sep)):
            yield f"output_prefix = {self.output_prefix!r}: must end in a name, as in data/corpus."

    @property
    def keys(self) -> list[str]:
        return self.json_keys or ["text"]

    @property
    def processes(self) -> int:
        return self.workers or usable_cpus()

    def to_model_args(self) -> ModelArgument:
        names = ("tokenizer_name_or_path", "trust_remote_code", "hub_token")
        return ModelArgument(**{name: getattr(self, name) for name in names})


PREPROCESS_CLASSES = (PreprocessArgument, TokenizerArgument)


def parse_preprocess(argv: Sequence[str]) -> tuple[PreprocessArgument, TokenizerArgument]:
    with parsing(PREPROCESS_CLASSES, argv) as ((args, files), faults, rejected):
        faults += required(rejected, args, "input", "output_prefix")
        if args and files:
            faults += [*missing_folders(args), *files.faults(args.tokenizer_name_or_path)]
            faults += files.missing_files()
            faults += [
                f"input = {p!r}: {fault}" for p in args.input or () if (fault := data_fault(p))
            ]
            if not (args.tokenizer_name_or_path or files.is_given or rejected):
                faults.append(f"There is no tokenizer. {NO_TOKENIZER}")
    return args, files
