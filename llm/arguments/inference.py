"""The model that `generate` and `eval` run, and the prompts that `generate` answers."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any

from llm.arguments import methods
from llm.arguments.base import Arguments, option, same_as
from llm.arguments.data import DataArgument
from llm.arguments.generate import GenerateArgument
from llm.arguments.hub import HubArgument
from llm.arguments.launch import LaunchArgument, world_size
from llm.arguments.model import ModelArgument
from llm.arguments.parsing.parser import parse
from llm.arguments.paths import data_fault, missing_folders
from llm.arguments.training import TrainingArguments, device_faults
from llm.errors import Faults, InputError

BATCH_SIZE = 16
TEMPLATE_FIELDS = (
    *("chat_template", "base_template", "default_system"),
    *("enable_thinking", "already_templated"),
)
_READING = ("task_name", "columns", "encoding", "skip_bad_rows", "max_samples")


def _bytes(size: object) -> int | None:
    found = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *(?:([KMGT])(I)?B)?", str(size).upper())
    power = " KMGT".index(found[2] or " ") if found else 0
    return int(float(found[1]) * (1024 if found[3] else 1000) ** power) if found else None


@dataclasses.dataclass(kw_only=True)
class InferenceArgument(Arguments):
    """The model to run, and where."""

    model_name_or_path: str | None = option(
        None, "A model, a checkpoint or an adapter, as a folder or a hub name. Required."
    )
    lora_path: str | None = option(None, "An adapter. `model_name_or_path` may then name its base.")
    prefix_path: str | None = option(None, "The same, for a prefix.")
    allow_other_base: bool = same_as(ModelArgument, "allow_other_base")
    tokenizer_name_or_path: str | None = same_as(ModelArgument, "tokenizer_name_or_path")
    trust_remote_code: bool = same_as(ModelArgument, "trust_remote_code")
    hub_token: str | None = same_as(HubArgument, "hub_token")
    from_aistudio: bool = same_as(HubArgument, "from_aistudio")
    aistudio_token: str | None = same_as(HubArgument, "aistudio_token")

    chat_template: str | None = same_as(DataArgument, "chat_template")
    base_template: str | None = same_as(DataArgument, "base_template")
    default_system: str | None = option(
        None, "The system prompt of conversations that have none. Unset: as the model was tuned."
    )
    enable_thinking: bool | None = option(
        None, "The switch of a template such as Qwen3's. Unset: as the model was tuned."
    )
    already_templated: bool | None = option(
        None,
        "Read a control token's spelling as that token. Unset: only if a model without a chat "
        "template was tuned so.",
    )

    batch_size: int = option(BATCH_SIZE, "Prompts or questions at a time.", at_least=1)
    device: str = same_as(TrainingArguments, "device")
    device_map: str | None = option(
        None,
        "Spread the layers over the devices: evenly, or filling each in turn. Unset: `auto` if "
        "the model is too large for one.",
        ("auto", "balanced", "balanced_low_0", "sequential"),
    )
    max_memory: dict[str, Any] | None = option(
        None, 'The room for weights on each device, as `{"0": "20GiB", "cpu": "60GiB"}`.'
    )
    dtype: str = option(
        "auto",
        "`auto` is fp32 on a CPU, and elsewhere the model's own.",
        ("auto", "float32", "bfloat16", "float16"),
    )
    weight_quantize_algo: str | None = option(
        None,
        "Pack the linear layers. Unset: as an adapter was trained.",
        methods.WEIGHT_QUANTIZE_ALGOS,
    )
    weight_blocksize: int = same_as(ModelArgument, "weight_blocksize")
    weight_double_quant: bool = same_as(ModelArgument, "weight_double_quant")
    dequantize: bool = same_as(ModelArgument, "dequantize")
    fast_path: bool = same_as(TrainingArguments, "fast_path")
    disable_tqdm: bool = same_as(TrainingArguments, "disable_tqdm")

    def _resolve(self) -> Iterator[str]:
        yield from device_faults(self.device)
        try:
            self.to_model_args()
        except InputError as error:
            yield from error.faults
        if (self.device_map or self.max_memory) and ":" in self.device:
            yield f"device = {self.device!r} is one device, and device_map uses all. Keep one."
        for place, size in (self.max_memory or {}).items():
            if not (_bytes(size) is not None and re.fullmatch(r"\d{1,4}|cpu", str(place))):
                yield (
                    f"max_memory has {place!r:.40}: {size!r:.40}. Map a device's number, or cpu, "
                    'to a size such as "20GiB".'
                )

    @property
    def room(self) -> dict[str | int, int | None]:
        """`max_memory` as accelerate takes it. It would read a small b as bits."""
        sizes = (self.max_memory or {}).items()
        return {key if key == "cpu" else int(key): _bytes(size) for key, size in sizes}

    def unused(self) -> Iterator[tuple[str, str]]:
        names = {field.name for field in dataclasses.fields(self)}
        yield from (pair for pair in self.to_model_args().unused() if pair[0] in names)
        if self.chat_template and self.base_template:
            yield "base_template", "chat_template is set"

    def to_model_args(self, **changes: Any) -> ModelArgument:
        names = (field.name for field in dataclasses.fields(ModelArgument))
        given = {n: getattr(self, n) for n in names if hasattr(self, n) and self.is_set(n)}
        return ModelArgument(**given | changes)

    def faults(self, rejected: set[str], launch: LaunchArgument | None = None) -> Iterator[str]:
        """What a command needs of these, beyond their own rules."""
        sources = ("model_name_or_path", "lora_path", "prefix_path")
        if not any(getattr(self, name) or name in rejected for name in sources):
            yield "model_name_or_path is required. Add it to the config, or pass it as a flag."
        yield from missing_folders(self)
        if launch and launch.processes > 1 and (self.device_map or self.max_memory):
            yield "device_map spreads one process over all devices. Remove it, or launch only one."
        if not launch and world_size() > 1:
            yield "This command is one process. Run it without torchrun; device_map uses all GPUs."


@dataclasses.dataclass(kw_only=True)
class PromptArgument(Arguments):
    """What to answer. With neither a prompt nor data, it is a chat in the terminal."""

    prompt: str | None = option(None, "One prompt, whose reply is printed as it comes.")
    dataset_name_or_path: str | None = option(
        None, "Rows in any training format, with or without replies, or a `.txt` file of lines."
    )
    output_file: str | None = option(None, "JSON Lines with the replies. Unset: standard output.")
    overwrite_output_file: bool = option(False, "Replace that file, once the new one is whole.")
    task_name: str | None = same_as(DataArgument, "task_name")
    columns: dict[str, Any] | None = same_as(DataArgument, "columns")
    encoding: str | None = same_as(DataArgument, "encoding")
    skip_bad_rows: bool = option(False, "Give a bad row an `error` for a reply, and go on.")
    max_samples: int | None = option(None, "Answer only the first N rows.", at_least=1)
    long_rows: str | None = option(
        None,
        "Cut a question that is longer than the model takes. Unset: it is a bad row.",
        ("truncate",),
    )

    def _resolve(self) -> Iterator[str]:
        try:
            self.columns = DataArgument(columns=self.columns, encoding=self.encoding).columns
        except InputError as error:
            yield from error.faults
        if self.prompt is not None and self.dataset_name_or_path:
            yield "prompt and dataset_name_or_path are both set. Keep one."
        if self.prompt is not None and not self.prompt.strip():
            yield "prompt is empty. Write one, or remove the key to chat."
        if self.output_file and self.is_chat:
            yield "output_file needs a prompt or dataset_name_or_path. Set one, or remove it."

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
    faults = Faults()
    (model, prompts, sampling), rejected = parse(GENERATE_CLASSES, argv, faults)
    faults += model.faults(rejected) if model else ()
    if prompts and (path := prompts.dataset_name_or_path) and (fault := data_fault(path)):
        faults.append(f"dataset_name_or_path = {path!r}: {fault}")
    faults.raise_any()
    return model, prompts, sampling
