"""The `Exporter` seam: what one file format must provide, and the Hugging Face folder's writer."""

import copy
import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor

from llm.arguments import ModelArgument, QuantArgument
from llm.checkpoint.weights import save_config, save_tokenizer_and_generation_config
from llm.data.chat.templates import stop_tokens
from llm.export import read_back
from llm.export.source_model import SourceModel
from llm.export.transformers_probes import save_floats_unconverted
from llm.modeling.loading import pretrained
from llm.modeling.loading.quantized import QuantizedReader, scheme_of
from llm.modeling.loading.weight_reader import take_tensor
from llm.modeling.structure import eos_token_ids
from llm.weight_formats.shards import SHARD_SIZE, in_file_layout, write_shards
from quantization.driver import Weights
from quantization.formats import FORMATS, encode
from quantization.formats.scheme import Coverage, QuantizedLayer, Scheme
from quantization.grid import Grid
from quantization.plan import LayerPlan
from quantization.recipe import Recipe


@dataclass
class Exporter(ABC):
    """Writes a quantized model in one file format. `formats.py` has a subclass for each."""

    # The format's value of `export_format`.
    name: ClassVar[str]
    symmetric_by_default: ClassVar[bool] = True
    # The programs that must load it, unless the user names others.
    main_readers: ClassVar[tuple[str, ...]] = ("vllm", "transformers")
    # Set these if the format allows only one group size, or only one dtype for its scales.
    group_size: ClassVar[int | None] = None
    scale_dtype: ClassVar[torch.dtype | None] = None
    # The most that listing one layer's tensors takes in the file.
    header_bytes: ClassVar[int] = 640

    args: QuantArgument
    source: SourceModel
    tokenizer: Any
    # The run's name, for a format that stores one.
    title: str
    # Its `grid` is set only once `check` has passed.
    recipe: Recipe
    # The programs that it is written for. `readers.py` has their rules.
    readers: tuple[str, ...]

    def check(self, plan: LayerPlan) -> str | None:
        """Why the format cannot hold this model, as a clause of an error message, or None.

        It is called before any weight is read, so the plan's layers have only their shapes.
        """
        return None

    def adapt(self, recipe: Recipe) -> Recipe:
        """Changes the recipe, if the format has its own rules for the unquantized weights."""
        return recipe

    def mix_choices(self) -> dict[str, list[Grid]]:
        """The grids that mixed precision may give each matrix, by its name in the model."""
        raise NotImplementedError(f"{self.name} has one grid for all layers")

    def shares_type_with(self, name: str) -> str:
        """A name that is the same for all matrices that a reader fuses."""
        return name

    def other_bytes(self, quantized: Collection[str]) -> int:
        """At least the bytes that the export takes beside these matrices' levels and scales."""
        source, total = self.source, 0
        for key, tensor in source.plan.model.state_dict().items():
            if key.removesuffix(".weight") in quantized:
                total += self.header_bytes
            elif key != source.head or not source.is_tied:
                # A vector may be kept in fp32.
                itemsize = self.recipe.dtype.itemsize if tensor.ndim > 1 else 4
                total += self.header_bytes + tensor.numel() * itemsize
        return total

    def stops(self) -> list[int]:
        """The tokens that end a reply: the template's, and those of the model's own settings."""
        own = eos_token_ids(self.source.generation_config())
        return list(dict.fromkeys([*stop_tokens(self.tokenizer), *own]))

    def unconverted_floats(self) -> list[str]:
        """The tensors that are saved as the model holds them, and not as its own files do."""
        return []

    @abstractmethod
    def write(self, layers: Iterable[Weights], folder: Path) -> int:
        """Writes the export into an empty folder, and returns the size of its weights in bytes.

        `layers` gives the weights outside the decoder layers first, and then each decoder layer's,
        by their names in the model. A value is a float tensor, or a `QuantizedLayer` with unsigned
        levels [outputs, inputs] and scales and zero points [outputs, groups]. Each layer is
        quantized when it is asked for, so a writer that streams holds only one in memory.
        """

    @abstractmethod
    def read(self, folder: Path) -> Iterable[tuple[str, Tensor]]:
        """Reads the export's weights back one layer at a time, as floats named as in `write`."""

    @property
    def scheme(self) -> Scheme:
        recipe = self.recipe
        return Scheme(self.name, recipe.grid or Grid(16), recipe.activations, self.args.is_mixed)


@dataclass
class HuggingFaceExporter(Exporter):
    """A folder of safetensors. `quantization.formats` has the codec for one layer's tensors."""

    # JSON files to write beside the model, by name.
    extra_files: dict[str, dict[str, Any]] = field(default_factory=dict)

    def write(self, layers: Iterable[Weights], folder: Path) -> int:
        source, tokenizer = self.source, self.tokenizer
        source.open()  # it settles the names in the files
        float_matrices = self.source.float_experts()
        if self.unconverted_floats():
            save_floats_unconverted(source.plan.model)

        def tensors() -> Iterator[tuple[str, Tensor]]:
            for layer in layers:
                yield from self.encode(layer)
            for name, tensor in source.untouched_tensors(self.recipe.dtype):
                if tensor.ndim == 2 and name.endswith(".weight"):
                    float_matrices.append(name.removesuffix(".weight"))
                yield name, tensor

        write_shards(tensors(), folder, SHARD_SIZE)
        config = copy.deepcopy(source.config)
        config.quantization_config = self.describe(source.plan.coverage(float_matrices))
        save_config(config, self.recipe.dtype, folder)
        save_tokenizer_and_generation_config(
            source.generation_config(), tokenizer, stop_tokens(tokenizer), folder
        )
        source.weights.write(folder)
        source.extras.write_files(folder)
        for name, content in self.extra_files.items():
            (folder / name).write_text(json.dumps(content), "utf-8")
        return sum(file.stat().st_size for file in folder.glob("*.safetensors"))

    def read(self, folder: Path) -> Iterator[tuple[str, Tensor]]:
        """It goes by the saved config and transformers' names, as any other reader does."""
        source, plan = self.source, self.source.plan
        args = ModelArgument(model_name_or_path=str(folder.absolute()))
        saved = SimpleNamespace(**json.loads((folder / "config.json").read_bytes()))
        reader, model = pretrained.open_weights(args, scheme_of(saved)), source.build_empty()
        assert isinstance(reader, QuantizedReader)
        unused = reader.unused_keys(model)
        untouched = {*source.towers, *source.extras.keys}
        if lost := untouched - {*reader.model_names(model).values(), *unused}:
            raise read_back.damaged(f"{min(lost)} is missing")
        for names in reader.fill(model):
            for name in names:
                yield from plan.as_quantized(name, take_tensor(model, name))
        for layer, inputs in reader.transforms.items():
            yield from ((read_back.input_name(layer, kind), x) for kind, x in inputs.items())
        # A shift gives a bias to a layer that the family builds without one.
        biases = {f"{plan.file_name(name)}.bias": f"{name}.bias" for name in plan.rounded}
        added = reader.read_unused(biases.keys() & unused)
        yield from ((biases[key], tensor) for key, tensor in added)

    def describe(self, coverage: Coverage) -> dict[str, Any]:
        """The config's `quantization_config`."""
        return FORMATS[self.name].describe(self.scheme, coverage)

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
        grid = layer.grid or self.scheme.grid
        ranges = layer.weight.scales.float().abs().amax(1) * (grid.middle - 1)
        weights[f"{name}.weight_quanter"] = [float(f"{value:.6g}") for value in ranges.tolist()]
        if "scale" in layer.inputs:
            inputs[f"{name}.activation_quanter"] = layer.inputs["scale"].item() * 127
