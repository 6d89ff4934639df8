"""What a checkpoint holds beyond the model that transformers builds from it.

A multi-token prediction head (`mtp.*`) is in the files but not in the model, and a processor's
settings are in files of their own. Every full model that Sculler saves gets both back.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from llm.arguments import ModelArgument
from llm.modeling.loading import pretrained
from llm.modeling.loading.weight_reader import WeightReader

_PROCESSOR_FILES = (
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    "audio_tokenizer_config.json",
)
_PROCESSOR_TEMPLATE = "chat_template.json"


@dataclass(frozen=True)
class SourceExtras:
    reader: WeightReader | None = None
    # The tensors that the model has no place for, by their names in the files.
    keys: Sequence[str] = ()
    files: Mapping[str, bytes] = field(default_factory=dict)

    @classmethod
    def find(cls, args: ModelArgument, reader: WeightReader, model: Any) -> Self:
        """`model` is the plain model that `reader`'s files are for, with or without its weights."""
        files = {}
        if model.config.sub_configs:  # a text-only model has no processor, so the hub is not asked
            for name in (*_PROCESSOR_FILES, _PROCESSOR_TEMPLATE):
                if file := pretrained.file_of("model_name_or_path", args, name):
                    files[name] = file.read_bytes()
        keys = reader.unused_keys(model)
        return cls(reader if keys else None, keys, files)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        if self.reader:
            yield from self.reader.read_unused(self.keys)

    def write_files(self, folder: Path) -> None:
        """Call it once the tokenizer is saved."""
        for name, content in self.files.items():
            # A processor would prefer this older file to the template that the run used.
            if name != _PROCESSOR_TEMPLATE or not (folder / "chat_template.jinja").exists():
                (folder / name).write_bytes(content)
