"""The generate command's arguments."""

import dataclasses
from collections.abc import Iterator, Sequence

from llm.arguments.base import Arguments, option, same_as
from llm.arguments.data import DataArgument, read_columns
from llm.arguments.generate import DETAIL_FIELDS, GenerateArgument
from llm.arguments.inference import InferenceArgument
from llm.arguments.parsing.parser import parsing
from llm.arguments.parsing.values import JsonObject
from llm.arguments.paths import data_fault

_READING = ("task_name", "columns", "encoding", "skip_bad_rows", "max_samples")
_UNWRITTEN_FORMATS = (".xls", ".xlsm", ".ods", ".arrow", ".gz", ".zip", ".zst", ".yaml", ".html")


@dataclasses.dataclass(kw_only=True)
class PromptArgument(Arguments):
    """What to answer. With neither a prompt nor data, it is a chat in the terminal."""

    prompt: str | None = option(None, "A single prompt. Its reply is printed as it is generated.")
    dataset_name_or_path: str | None = option(
        None,
        "Prompts to answer: rows in any training format, with or without replies, or a `.txt` file "
        "with one prompt per line.",
    )
    output_file: str | None = option(
        None,
        "The file to write the replies to: `.csv`, `.tsv`, `.xlsx`, `.parquet`, `.json`, or JSON "
        "Lines under any other name. If unset, they are printed.",
    )
    overwrite_output_file: bool = option(
        False, "Replace an earlier `output_file`. It is kept until the new one is complete."
    )
    task_name: str | None = same_as(DataArgument, "task_name")
    columns: JsonObject | None = same_as(DataArgument, "columns")
    encoding: str | None = same_as(DataArgument, "encoding")
    skip_bad_rows: bool = option(
        False, "Write an `error` in place of the reply for a row that cannot be read, and continue."
    )
    max_samples: int | None = option(None, "Answer only the first N rows.", at_least=1)
    long_rows: str | None = option(
        None,
        "Truncate a prompt that is longer than the model allows. If unset, such a row counts as a "
        "bad row.",
        ("truncate",),
    )

    def _resolve(self) -> Iterator[str]:
        if self.prompt is not None and self.dataset_name_or_path:
            yield "prompt and dataset_name_or_path are both set. Keep one."
        if self.prompt is not None and not self.prompt.strip():
            yield "prompt is empty. Write one, or remove the key to chat."
        if self.output_file and self.is_chat:
            yield "output_file needs a prompt or dataset_name_or_path. Set one, or remove it."
        self.columns = self.columns and read_columns(self.columns)
        if (self.output_file or "").lower().endswith(_UNWRITTEN_FORMATS):
            yield (
                f"output_file = {self.output_file!r}: Sculler does not write that format. Use "
                ".csv, .tsv, .xlsx, .parquet, .json or .jsonl."
            )

    @property
    def is_chat(self) -> bool:
        return self.prompt is None and not self.dataset_name_or_path

    def unused(self) -> Iterator[tuple[str, str]]:
        if not self.dataset_name_or_path:
            yield from (
                (name, "there is no data") for name in _READING if self.is_non_default(name)
            )
        if self.overwrite_output_file and not self.output_file:
            yield "overwrite_output_file", "there is no output_file"


GENERATE_CLASSES = (InferenceArgument, PromptArgument, GenerateArgument)


def parse_generate(
    argv: Sequence[str],
) -> tuple[InferenceArgument, PromptArgument, GenerateArgument]:
    with parsing(GENERATE_CLASSES, argv) as ((model, prompts, sampling), faults, rejected):
        faults += model.faults(rejected) if model else ()
        if prompts and (path := prompts.dataset_name_or_path) and (fault := data_fault(path)):
            faults.append(f"dataset_name_or_path = {path!r}: {fault}")
        if prompts and prompts.is_chat and sampling:
            for name in filter(sampling.is_non_default, DETAIL_FIELDS):
                faults.append(f"{name} needs a prompt or dataset_name_or_path, and not a chat.")
    return model, prompts, sampling
