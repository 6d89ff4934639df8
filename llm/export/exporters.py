"""Writes what the driver yields as a Hugging Face folder, or as a GGUF file."""

import copy
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from llm.checkpoint.weights import save_config, save_tokenizer_and_generation_config
from llm.data.chat.templates import stop_tokens
from llm.export.plan import ExportPlan
from llm.export.source_model import SourceModel
from llm.families.table import exportable
from llm.weight_formats.shards import SHARD_SIZE, in_file_layout, write_shards
from quantization import formats
from quantization.driver import Weights
from quantization.formats import gguf_file
from quantization.formats.scheme import QuantizedLayer


class Files:
    """Building one refuses a model or a tokenizer that the format cannot hold."""

    def __init__(self, choices: ExportPlan, tokenizer: Any, lists_scales: bool) -> None:
        self.choices, self.tokenizer, self.lists_scales = choices, tokenizer, lists_scales
        self._gguf(choices.plan.config)
        # PaddleNLP's lists of ranges, by file and layer.
        self._ranges: dict[str, dict[str, Any]] = {"weight_scales.json": {}, "act_scales.json": {}}

    def write(
        self, layers: Iterable[Weights], source: SourceModel, title: str, folder: Path
    ) -> int:
        """Returns the bytes of the weights' files."""
        stops, generation = stop_tokens(self.tokenizer), source.generation_config()
        if gguf := self._gguf(source.config):  # training may have changed the config
            tensors = (pair for layer in layers for pair in layer.items())
            gguf.write(tensors, source.plan.model, title, stops, folder)
            return (folder / gguf.name).stat().st_size

        encoded = (pair for layer in layers for pair in self._encoded(layer, source))
        write_shards(encoded, folder, SHARD_SIZE)
        config = copy.deepcopy(source.config)
        config.quantization_config = formats.describe(self.choices.scheme, source.plan.coverage())
        save_config(config, self.choices.recipe.dtype, folder)
        save_tokenizer_and_generation_config(generation, self.tokenizer, stops, folder)
        source.weights.write(folder)
        more = dict(self._ranges) if self.lists_scales else {}
        if self.choices.format == "gptq":  # auto-gptq takes only the keys that it knows
            keys = ("bits", "group_size", "sym", "desc_act")
            more["quantize_config.json"] = {key: config.quantization_config[key] for key in keys}
        for name, content in more.items():
            (folder / name).write_text(json.dumps(content), "utf-8")
        return sum(file.stat().st_size for file in folder.glob("*.safetensors"))

    def _gguf(self, config: Any) -> gguf_file.GgufFile | None:
        if self.choices.format != gguf_file.NAME:
            return None
        return gguf_file.GgufFile(
            config, self.tokenizer, self.choices.recipe.grid, exportable("gguf")
        )

    def _encoded(self, layer: Weights, source: SourceModel) -> Iterator[tuple[str, Tensor]]:
        plan, floats = source.plan, {}
        for key, weight in layer.items():
            name, _, field = key.rpartition(".")
            if isinstance(weight, QuantizedLayer):
                self._list_ranges(plan.file_name(name), weight)
                yield from formats.encode(plan.file_name(name), weight, self.choices.scheme).items()
            elif name in plan.rounded:
                yield f"{plan.file_name(name)}.{field}", weight
            else:
                floats[key] = weight
        # auto-gptq leaves a tied head at zero, without a word, unless the file has it too.
        if self.choices.format == "gptq" and source.embedding in floats:
            floats.setdefault(source.head, floats[source.embedding].clone())
        yield from in_file_layout(plan.model, floats)

    def _list_ranges(self, name: str, layer: QuantizedLayer) -> None:
        if not self.lists_scales:
            return
        weights, inputs = self._ranges.values()
        steps = layer.weight.scales.float().abs().amax(1) * (self.choices.scheme.grid.middle - 1)
        weights[f"{name}.weight_quanter"] = [float(f"{value:.6g}") for value in steps.tolist()]
        if "scale" in layer.inputs:
            inputs[f"{name}.activation_quanter"] = layer.inputs["scale"].item() * 127
