"""The model that `generate` and `eval` run."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

from llm.arguments import methods
from llm.arguments.base import Arguments, option, same_as
from llm.arguments.data import DataArgument
from llm.arguments.hub import HubArgument
from llm.arguments.launch import LaunchArgument, is_launched, world_size
from llm.arguments.model import ModelArgument
from llm.arguments.parsing.values import JsonObject
from llm.arguments.paths import missing_folders
from llm.arguments.training import TrainingArguments

BATCH_SIZE = 16
TEMPLATE_FIELDS = (
    *("chat_template", "base_template", "default_system"),
    *("enable_thinking", "already_templated"),
)


def _bytes(size: object) -> int | None:
    found = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *(?:([KMGT])(I)?B)?", str(size).upper())
    power = " KMGT".index(found[2] or " ") if found else 0
    return int(float(found[1]) * (1024 if found[3] else 1000) ** power) if found else None


@dataclasses.dataclass(kw_only=True)
class InferenceArgument(Arguments):
    """The model to run, and where."""

    model_name_or_path: str | None = option(
        None, "The model, checkpoint or adapter to run, as a folder or a hub name. Required."
    )
    lora_path: str | None = option(
        None,
        "A LoRA adapter to run. `model_name_or_path` is then optional, and overrides its base "
        "model.",
    )
    prefix_path: str | None = option(
        None, "A prefix tuning adapter to run, in the same way as `lora_path`."
    )
    allow_other_base: bool = same_as(ModelArgument, "allow_other_base")
    model_revision: str | None = same_as(ModelArgument, "model_revision")
    tokenizer_name_or_path: str | None = same_as(ModelArgument, "tokenizer_name_or_path")
    trust_remote_code: bool = same_as(ModelArgument, "trust_remote_code")
    hub_token: str | None = same_as(HubArgument, "hub_token")
    from_aistudio: bool = same_as(HubArgument, "from_aistudio")
    aistudio_token: str | None = same_as(HubArgument, "aistudio_token")

    chat_template: str | None = same_as(DataArgument, "chat_template")
    base_template: str | None = same_as(DataArgument, "base_template")
    default_system: str | None = option(
        None,
        "The system prompt for conversations that have none. If unset, the one that the model was "
        "fine-tuned with.",
    )
    enable_thinking: bool | None = option(
        None,
        "Turn reasoning on or off in a chat template that supports it, such as Qwen3's. If unset, "
        "as during fine-tuning.",
    )
    already_templated: bool | None = option(
        None,
        "Tokenize text that spells a special token as that token. If unset, true only for a model "
        "without a chat template that was fine-tuned that way.",
    )

    batch_size: int = option(
        BATCH_SIZE, "The number of prompts or questions to process at a time.", at_least=1
    )
    device: str = same_as(TrainingArguments, "device")
    device_map: str | None = option(
        None,
        "Spread the model's layers over several devices, evenly or by filling each in turn. If "
        "unset, `auto` when the model does not fit on one.",
        ("auto", "balanced", "balanced_low_0", "sequential"),
    )
    max_memory: JsonObject | None = option(
        None,
        'The memory that weights may use on each device, such as `{"0": "20GiB", "cpu": "60GiB"}`.',
    )
    dtype: str = option(
        "auto",
        "The dtype to run the model in. `auto` is float32 on a CPU, and the model's own dtype "
        "elsewhere.",
        ("auto", "float32", "bfloat16", "float16"),
    )
    weight_quantize_algo: str | None = option(
        None,
        "Quantize the linear layers as the model loads. If unset, an adapter's base model is "
        "quantized as it was during training.",
        methods.WEIGHT_QUANTIZE_ALGOS,
    )
    weight_blocksize: int = same_as(ModelArgument, "weight_blocksize")
    weight_double_quant: bool = same_as(ModelArgument, "weight_double_quant")
    dequantize: bool = same_as(ModelArgument, "dequantize")
    fast_path: bool = same_as(TrainingArguments, "fast_path")
    disable_tqdm: bool = same_as(TrainingArguments, "disable_tqdm")

    def _resolve(self) -> Iterator[str]:
        if (self.device_map or self.max_memory) and ":" in self.device:
            yield f"device = {self.device!r} is one device, and device_map uses all. Keep one."
        for place, size in (self.max_memory or {}).items():
            if not (_bytes(size) is not None and re.fullmatch(r"\d{1,4}|cpu", str(place))):
                yield (
                    f"max_memory has {place!r:.40}: {size!r:.40}. Map a device's number, or cpu, "
                    'to a size such as "20GiB".'
                )
        self.to_model_args()

    @property
    def room(self) -> dict[str | int, int | None]:
        """`max_memory` in bytes. accelerate would read a lowercase b as bits."""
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
        """The rules of a command. `launch` is None if the command is always one process."""
        sources = ("model_name_or_path", "lora_path", "prefix_path")
        if not any(getattr(self, name) or name in rejected for name in sources):
            yield "model_name_or_path is required. Add it to the config, or pass it as a flag."
        yield from missing_folders(self)
        if launch and launch.processes > 1 and (self.device_map or self.max_memory):
            yield "device_map spreads one process over all devices. Remove it, or launch only one."
        if not launch and is_launched() and world_size() > 1:
            yield "This command is one process. Run it without torchrun; device_map uses all GPUs."
