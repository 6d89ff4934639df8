"""The merge command's arguments."""

import dataclasses
from collections.abc import Iterator, Sequence

from llm.arguments import methods
from llm.arguments.base import option, same_as
from llm.arguments.hub import HubArgument
from llm.arguments.model import ModelArgument
from llm.arguments.parsing import values
from llm.arguments.parsing.parser import parsing, required
from llm.arguments.paths import missing_folders
from llm.arguments.training import TrainingArguments


@dataclasses.dataclass(kw_only=True)
class MergeArgument(HubArgument):
    """The adapter, its base, and the merged model."""

    lora_path: str | None = option(
        None,
        "The LoRA adapter to merge, as a folder or a hub name. Without one, the model is only "
        "saved again.",
    )
    output_dir: str | None = option(None, "The folder for the merged model. Required.")
    model_name_or_path: str | None = option(
        None, "The base model. If unset, the one named in the adapter's config."
    )
    model_revision: str | None = same_as(ModelArgument, "model_revision")
    allow_other_base: bool = same_as(ModelArgument, "allow_other_base")
    trust_remote_code: bool = same_as(ModelArgument, "trust_remote_code")
    save_dtype: str = same_as(TrainingArguments, "save_dtype")
    quantize_to: str | None = option(
        None,
        "Save the linear layers in bitsandbytes' 4 bits, of this type. `sculler quant` has the "
        "other formats.",
        methods.BLOCKWISE,
    )
    max_shard_size: float | None = option(
        None,
        "The largest size of one weights file, in GB. If unset, the size of the base model's "
        "largest file, up to 5.",
        above=0,
    )
    overwrite_output_dir: bool = option(
        False, "Replace an earlier merge in `output_dir`. It is kept until the new one is complete."
    )
    device: str = option(
        "auto",
        "The device that quantizes, for `quantize_to` or for the base of a QLoRA adapter.",
        check=values.check_device_name,
    )
    disable_tqdm: bool = same_as(TrainingArguments, "disable_tqdm")

    weight_quantize_algo: str | None = option(
        None,
        "Round the base model's weights with this method before merging. If unset, as when the "
        "adapter was trained.",
        methods.WEIGHT_QUANTIZE_ALGOS,
    )
    weight_blocksize: int = same_as(ModelArgument, "weight_blocksize")
    weight_double_quant: bool = same_as(ModelArgument, "weight_double_quant")
    weight_double_quant_block_size: int = same_as(ModelArgument, "weight_double_quant_block_size")

    def _resolve(self) -> Iterator[str]:
        yield from super()._resolve()
        yield from methods.resolve_weight_quantization(self)

    def unused(self) -> Iterator[tuple[str, str]]:
        yield from super().unused()
        yield from methods.unused_weight_quantization(self)

    def to_model_args(self) -> ModelArgument:
        shared = ("model_name_or_path", "model_revision", "lora_path", "trust_remote_code")
        hub = ("hub_token", "from_aistudio", "aistudio_token")
        return ModelArgument(**{name: getattr(self, name) for name in (*shared, *hub)})


def parse_merge(argv: Sequence[str]) -> MergeArgument:
    with parsing([MergeArgument], argv) as ((args,), faults, rejected):
        source = "model_name_or_path" if args and args.model_name_or_path else "lora_path"
        faults += required(rejected, args, source, "output_dir")
        if args and args.weight_quantize_algo and not args.lora_path:
            faults.append("weight_quantize_algo is for merging a QLoRA adapter. Set lora_path.")
        faults += missing_folders(args) if args else []
    return args
