"""The `Exporter` seam: what one file format must provide, and the Hugging Face folder's writer."""

import copy
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from llm.arguments import QuantArgument
from llm.checkpoint.weights import save_config, save_tokenizer_and_generation_config
from llm.data.chat.templates import stop_tokens
from llm.export.source_model import SourceModel
from llm.weight_formats.shards import SHARD_SIZE, in_file_layout, write_shards
from quantization.driver import Weights
from quantization.formats import FORMATS, encode
from quantization.formats.scheme import QuantizedLayer, Scheme
from quantization.grid import Grid
from quantization.plan import LayerPlan
from quantization.recipe import Recipe


@dataclass
class Exporter(ABC):
    """Writes a quantized model in one file format. `formats.py` has a subclass for each."""

    # The format's value of `export_format`.
    name: ClassVar[str]
    symmetric_by_default: ClassVar[bool] = True
    # Set these if the format allows only one group size, or only one dtype for its scales.
    group_size: ClassVar[int | None] = None
    scale_dtype: ClassVar[torch.dtype | None] = None

    args: QuantArgument
    source: SourceModel
    tokenizer: Any
    # The run's name, for a format that stores one.
    title: str
    # Its `grid` is set only once `check` has passed.
    recipe: Recipe

    def check(self, plan: LayerPlan) -> str | None:
        """Why the format cannot hold this model, as a clause of an error message, or None.

        It is called before any weight is read, so the plan's layers have only their shapes.
        """
        return None

    def adapt(self, recipe: Recipe) -> Recipe:
        """Changes the recipe, if the format has its own rules for the unquantized weights."""
        return recipe

    def warnings(self, plan: LayerPlan) -> Iterable[str]:
        """What the user should know about the programs that will read this export."""
        return ()

    @abstractmethod
    def write(self, layers: Iterable[Weights], folder: Path) -> int:
        """Writes the export into an empty folder, and returns the size of its weights in bytes.

        `layers` gives the weights outside the decoder layers first, and then each decoder layer's,
        by their names in the model. A value is a float tensor, or a `QuantizedLayer` with unsigned
        levels [outputs, inputs] and scales and zero points [outputs, groups]. Each layer is
        quantized when it is asked for, so a writer that streams holds only one in memory.
        """

    @property
    def scheme(self) -> Scheme:
        return Scheme(self.name, self.recipe.grid or Grid(16), self.recipe.activations)


@dataclass
class HuggingFaceExporter(Exporter):
    """A folder of safetensors. `quantization.formats` has the codec for one layer's tensors."""

    # JSON files to write beside the model, by name.
    extra_files: dict[str, dict[str, Any]] = field(default_factory=dict)

    def warnings(self, plan: LayerPlan) -> Iterable[str]:
        if name := plan.partly_skipped():
            yield f"vLLM will refuse this export: it joins {name} with a layer that is skipped."

    def write(self, layers: Iterable[Weights], folder: Path) -> int:
        source, tokenizer = self.source, self.tokenizer
        float_matrices = self.source.float_experts()

        def tensors() -> Iterator[tuple[str, Tensor]]:
            for layer in layers:
                yield from self.encode(layer)
            for name, tensor in source.untouched_tensors(self.recipe.dtype):
                if tensor.ndim == 2 and name.endswith(".weight"):
                    float_matrices.append(name.removesuffix(".weight"))
                yield name, tensor

        write_shards(tensors(), folder, SHARD_SIZE)
        config = copy.deepcopy(source.config)
        config.quantization_config = FORMATS[self.name].describe(
            self.scheme, source.plan.coverage(float_matrices)
        )
        save_config(config, self.recipe.dtype, folder)
        save_tokenizer_and_generation_config(
            source.generation_config(), tokenizer, stop_tokens(tokenizer), folder
        )
        source.weights.write(folder)
        source.extras.write_files(folder)
        for name, content in self.extra_files.items():
            (folder / name).write_text(json.dumps(content), "utf-8")
        return sum(file.stat().st_size for file in folder.glob("*.safetensors"))

    def encode(self, layer: Weights) -> Iterator[tuple[str, Tensor]]:
        """One item of `layers` as the file's tensors, under the file's names."""
        plan, floats = self.source.plan, {}
        for key, weight in layer.items():
            name, _, attribute = key.rpartition(".")
            if isinstance(weight, QuantizedLayer):
                if self.args.do_ptq and not self.args.float_type:
                    self._list_ranges(plan.file_name(name), weight)
                yield from encode(plan.file_name(name), weight, self.scheme).items()
            elif name in plan.rounded:
                yield f"{plan.file_name(name)}.{attribute}", weight
            else:
                floats[key] = weight
        yield from in_file_layout(plan.model, floats)

    def _list_ranges(self, name: str, layer: QuantizedLayer) -> None:
        """Adds the layer to PaddleNLP's two lists of ranges."""
        weights = self.extra_files.setdefault("weight_scales.json", {})
        inputs = self.extra_files.setdefault("act_scales.json", {})
        ranges = layer.weight.scales.float().abs().amax(1) * (self.scheme.grid.middle - 1)
        weights[f"{name}.weight_quanter"] = [float(f"{value:.6g}") for value in ranges.tolist()]
        if "scale" in layer.inputs:
            inputs[f"{name}.activation_quanter"] = layer.inputs["scale"].item() * 127
