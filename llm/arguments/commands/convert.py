"""The convert command's arguments."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from llm.arguments import limits
from llm.arguments.base import Arguments, option, same_as
from llm.arguments.commands.preprocess import TokenizerArgument
from llm.arguments.hub import HubArgument, unused_revision
from llm.arguments.model import ModelArgument
from llm.arguments.parsing.parser import parsing, required
from llm.arguments.paths import missing_folders
from llm.arguments.training import TrainingArguments

_MEGATRON_FIELDS = (
    *("tensor_parallel_degree", "pipeline_parallel_degree", "virtual_pp_degree"),
    *("num_layers_per_virtual_pipeline_stage", "make_vocab_size_divisible_by", "legacy_names"),
    "transformer_impl",
)


@dataclass(kw_only=True)
class ConvertArgument(Arguments):
    """The model to convert, and the format to write."""

    model_name_or_path: str | None = option(
        None,
        "The model to convert, in Hugging Face's, Qwen-1's or Megatron's format. The format is "
        "detected from its files. Required.",
    )
    model_revision: str | None = same_as(ModelArgument, "model_revision")
    output_dir: str | None = option(None, "The folder for the converted model. Required.")
    saver: str | None = option(
        None,
        "The format to write. If unset, `megatron` when the source is a plain Hugging Face model "
        "or any of the next seven keys is set, and otherwise `huggingface`.",
        ("megatron", "huggingface"),
    )
    tensor_parallel_degree: int = option(
        1,
        "The tensor parallel size of the Megatron checkpoint to write.",
        at_least=1,
        at_most=limits.MAX_PROCESSES,
    )
    pipeline_parallel_degree: int = option(
        1,
        "The number of pipeline stages of the Megatron checkpoint to write.",
        at_least=1,
        at_most=limits.MAX_LAYERS,
    )
    virtual_pp_degree: int = option(
        1,
        "The number of virtual stages (interleaved chunks of layers) on each pipeline stage.",
        at_least=1,
        at_most=limits.MAX_LAYERS,
    )
    num_layers_per_virtual_pipeline_stage: int | None = option(
        None,
        "The number of layers in each virtual stage. An alternative to `virtual_pp_degree`.",
        at_least=1,
    )
    make_vocab_size_divisible_by: int | None = option(
        None,
        "Pad each tensor parallel rank's part of the vocabulary to a multiple of this. If unset, "
        "the source checkpoint's value, or 128.",
        at_least=1,
        at_most=2**16,
    )
    legacy_names: bool | None = option(
        None,
        "Use the tensor names from before Megatron Core. If unset, follow the source checkpoint.",
    )
    transformer_impl: str | None = option(
        None,
        "The build of Megatron's layers that will load the checkpoint, which names their norms. "
        "If unset, `transformer_engine`, as in Megatron.",
        ("transformer_engine", "local"),
    )
    template_model: str | None = option(
        None,
        "A Hugging Face model to take the config and tokenizer from, for a Megatron checkpoint "
        "that another tool wrote.",
    )
    tokenizer_name_or_path: str | None = same_as(ModelArgument, "tokenizer_name_or_path")
    max_shard_size: float = option(
        5.0, "The largest size of one Hugging Face weights file, in GB.", above=0
    )
    overwrite_output_dir: bool = option(
        False,
        "Replace an earlier conversion in `output_dir`. It is kept until the new one is complete.",
    )
    hub_token: str | None = same_as(HubArgument, "hub_token")
    disable_tqdm: bool = same_as(TrainingArguments, "disable_tqdm")

    def _resolve(self) -> Iterator[str]:
        if self.num_layers_per_virtual_pipeline_stage and self.is_non_default("virtual_pp_degree"):
            yield "virtual_pp_degree and num_layers_per_virtual_pipeline_stage overlap. Keep one."
        is_virtual = self.num_layers_per_virtual_pipeline_stage or self.virtual_pp_degree > 1
        if is_virtual and self.pipeline_parallel_degree == 1:
            yield "Virtual stages need a pipeline. Set pipeline_parallel_degree to 2 or more."

    def saver_for(self, layout: str) -> str:
        wants_megatron = layout == "huggingface" or any(map(self.is_set, _MEGATRON_FIELDS))
        return self.saver or ("megatron" if wants_megatron else "huggingface")

    def unused(self, layout: str = "megatron") -> Iterator[tuple[str, str]]:
        yield from unused_revision(self)
        if self.saver_for(layout) == "huggingface":
            names = filter(self.is_non_default, _MEGATRON_FIELDS)
            yield from ((name, "a Hugging Face model has no split") for name in names)
        elif self.is_non_default("max_shard_size"):
            yield "max_shard_size", "Megatron has a file for each rank"
        if self.template_model and layout != "megatron":
            yield "template_model", "the model has a config of its own"


CONVERT_CLASSES = (ConvertArgument, TokenizerArgument)


def parse_convert(argv: Sequence[str]) -> tuple[ConvertArgument, TokenizerArgument]:
    with parsing(CONVERT_CLASSES, argv) as ((args, files), faults, rejected):
        faults += required(rejected, args, "model_name_or_path", "output_dir")
        if args and files:
            faults += [*missing_folders(args), *files.faults(args.tokenizer_name_or_path)]
            faults += files.missing_files()
    return args, files
