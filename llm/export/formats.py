"""The formats that `quant` writes.

To add one, subclass `Exporter`, list it in `EXPORTERS`, and add its name to the choices of
`export_format` in `llm/arguments/quant.py`.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.awq import AWQ_SCALES_MAPPINGS

from llm.arguments.quant import GGUF_TYPES
from llm.export import transformers_probes
from llm.export.exporter import Exporter, HuggingFaceExporter
from llm.families.table import exportable
from llm.modeling.loading.quantized import MXFP4
from llm.weight_formats.gguf_reader import GgufReader
from llm.weight_formats.ollama import write_modelfile
from quantization.architectures import joined_with
from quantization.driver import Weights
from quantization.errors import QuantizationError
from quantization.experts import DOWN, GATE, UP, join_gate_and_up
from quantization.float_grid import Fp8Grid
from quantization.formats import compressed_tensors, gguf_file, gptq, sculler
from quantization.formats.compressed_floats import mxfp4_exponents
from quantization.formats.scheme import Coverage, pack_pairs
from quantization.gguf_grids import GGUF_GRIDS
from quantization.gguf_mixes import GgufMix, fitted, mixable
from quantization.grid import Grid, QuantizedWeight
from quantization.plan import INPUTS, OUTPUTS, LayerPlan
from quantization.recipe import Recipe

_NO_CONV1D = "its readers do not replace Conv1D layers"
_GGUF_KINDS = {"float16": "F16", "weight_only_int8": "Q8_0", "weight_only_int4": "Q4_0"}


class CompressedTensorsExporter(HuggingFaceExporter):
    name = compressed_tensors.NAME

    def check(self, plan: LayerPlan) -> str | None:
        return _NO_CONV1D if plan.has_conv1d else None

    def mix_choices(self) -> dict[str, list[Grid]]:
        grids = [replace(self.scheme.grid, bits=bits) for bits in (4, 8)]
        return dict.fromkeys(self.source.plan.rounded, grids)

    def shares_type_with(self, name: str) -> str:
        """vLLM fuses the layers that read one input, and transformers reads all experts alike."""
        return "experts" if ".experts." in name else joined_with(name)[0]

    def other_bytes(self, quantized: Collection[str]) -> int:
        extras = sum(self.header_bytes + each.nbytes for _, each in self.source.extras.tensors())
        return super().other_bytes(quantized) + extras

    def unconverted_floats(self) -> list[str]:
        if "transformers" not in self.readers or isinstance(self.recipe.grid, Fp8Grid):
            return []
        return transformers_probes.converted_floats(self.source.plan)

    def describe(self, coverage: Coverage) -> dict[str, Any]:
        plan, by_bits = self.source.plan, dict[int, list[str]]()
        # transformers reads every MoE expert by the first group.
        for name, grid in sorted(self.recipe.grids.items(), key=lambda x: ".experts." not in x[0]):
            by_bits.setdefault(grid.bits, []).extend(dict.fromkeys([name, plan.file_name(name)]))
        config = super().describe(replace(coverage, by_bits=by_bits))
        is_packed = "pack" in config["format"]
        if is_packed and transformers_probes.needs_float_weights(plan, replaces_layers=False):
            config["dequantize"] = True  # transformers then unpacks the weights as it reads them
        return config


class GptqExporter(HuggingFaceExporter):
    name, scale_dtype = "gptq", torch.float16

    def check(self, plan: LayerPlan) -> str | None:
        return _check_widths(plan, 32 // (self.args.bits or 32), [OUTPUTS, INPUTS])

    def write(self, layers: Iterable[Weights], folder: Path) -> int:
        self.extra_files["quantize_config.json"] = gptq.quantize_config(self.scheme)
        return super().write(layers, folder)

    def encode(self, layer: Weights) -> Iterator[tuple[str, Tensor]]:
        # auto-gptq silently leaves a tied head at zero, unless the file has a copy of it.
        if isinstance(embedding := layer.get(self.source.embedding), Tensor):
            layer = {self.source.head: embedding.clone()} | layer
        return super().encode(layer)


class AwqExporter(HuggingFaceExporter):
    name, scale_dtype, symmetric_by_default = "awq", torch.float16, False

    def check(self, plan: LayerPlan) -> str | None:
        if plan.has_conv1d:
            return _NO_CONV1D
        # transformers expects AutoAWQ's `scales` weight on these families' activations.
        if plan.config.model_type in AWQ_SCALES_MAPPINGS:
            return "its readers disagree on this family's activations"
        return _check_widths(plan, 8, [OUTPUTS])


class GptOssExporter(HuggingFaceExporter):
    """MXFP4 as gpt-oss is published: each layer's experts in stacks, and all else float."""

    name = MXFP4

    def check(self, plan: LayerPlan) -> str | None:
        return "it needs the experts of every layer quantized" if plan.skips_experts else None

    def describe(self, coverage: Coverage) -> dict[str, Any]:
        inner = (f"{coverage.stack}.*.{name}" for name in ("self_attn", "mlp.router"))
        outer = (name.removesuffix(".weight") for name in (self.source.embedding, self.source.head))
        return {"quant_method": self.name, "modules_to_not_convert": [*inner, *outer]}

    def encode(self, layer: Weights) -> Iterator[tuple[str, Tensor]]:
        rest: dict[str, Any] = dict(layer)
        for name in (
            key.removesuffix(".0.0.weight") for key in layer if key.endswith(".0.0.weight")
        ):
            experts = self.source.plan.model.get_submodule(name)
            fields = [
                [
                    _mxfp4_fields(rest.pop(f"{matrix}.weight").weight, rest.pop(f"{matrix}.bias"))
                    for matrix in (f"{name}.{number}.{kind}" for number in range(len(experts)))
                ]
                for kind in (GATE, UP, DOWN)
            ]
            for field in fields[0][0]:
                gate, up, down = (torch.stack([each[field] for each in kind]) for kind in fields)
                yield f"{name}.gate_up_proj_{field}", join_gate_and_up(experts.fused, gate, up, 1)
                yield f"{name}.down_proj_{field}", down
        yield from super().encode(rest)


class ScullerExporter(HuggingFaceExporter):
    """Our own format, which holds any recipe. Only Sculler reads it."""

    name, main_readers = sculler.NAME, ("sculler",)


class GgufExporter(Exporter):
    name, scale_dtype, group_size = gguf_file.NAME, torch.float16, gguf_file.BLOCK
    main_readers, header_bytes = ("llama.cpp", "ollama"), 128

    def check(self, plan: LayerPlan) -> str | None:
        try:
            self._file()
        except QuantizationError as error:
            return str(error)
        return _check_widths(plan, gguf_file.BLOCK, [INPUTS]) if self.args.bits else None

    def adapt(self, recipe: Recipe) -> Recipe:
        """Gives each matrix its type. llama.cpp wants the rest in float16, and vectors in fp32."""
        recipe = replace(recipe, dtype=torch.float16, vector_dtype=torch.float32)
        if not recipe.grid:
            return recipe
        source, plan = self.source, self.source.plan
        embedding, head = (key.removesuffix(".weight") for key in (source.embedding, source.head))
        outer = [name for name in (embedding, head) if not plan.skips(name)]
        if source.is_tied and len(outer) == 1:  # they are one matrix
            outer = []
        if self.args.quant_type not in GGUF_TYPES:
            grids: dict[str, Grid] = dict.fromkeys(outer, GGUF_GRIDS["Q8_0"])
            return replace(recipe, grid=GGUF_GRIDS[self.kind], grids=grids)
        mix = GgufMix(
            self.args.quant_type.upper(), source.config, is_calibrated=bool(recipe.batches)
        )
        wanted = dict.fromkeys(outer, mix.head)
        # QAT does not simulate the embedding's rounding, so there it keeps more bits.
        if embedding in outer and not (source.is_tied or self.args.do_qat):
            wanted[embedding] = mix.main
        for number, names in enumerate(plan.targets):
            wanted |= {f"{plan.stack}.{number}.{name}": mix.layer(number, name) for name in names}
        grids = {
            name: fitted(grid, plan.model.get_submodule(name).weight.shape[1])
            for name, grid in wanted.items()
        }
        return replace(recipe, grid=mix.main, grids=grids, always_clips=not self.args.do_qat)

    @property
    def kind(self) -> str:
        """llama.cpp's name for the file's type."""
        name = self.args.quant_type
        return gguf_file.MIXED if self.args.is_mixed else _GGUF_KINDS.get(name, name.upper())

    def mix_choices(self) -> dict[str, list[Grid]]:
        model = self.source.plan.model
        return {
            name: list(mixable(model.get_submodule(name).weight.shape[1]))
            for name in self.recipe.grids
        }

    def other_bytes(self, quantized: Collection[str]) -> int:
        """The vocabulary is most of it. A file without weights shows its size."""
        file = self._file()
        with TemporaryDirectory() as folder:
            file.write([], self.source.plan.model, self.title, self.stops(), Path(folder))
            return super().other_bytes(quantized) + Path(folder, file.name).stat().st_size

    def write(self, layers: Iterable[Weights], folder: Path) -> int:
        file, tensors = self._file(), (pair for layer in layers for pair in layer.items())
        stops, generation = self.stops(), self.source.generation_config()
        file.write(tensors, self.source.plan.model, self.title, stops, folder)
        write_modelfile(
            f"./{file.name}", self.tokenizer, stops, generation, folder, file.vocabulary.adds_bos
        )
        return (folder / file.name).stat().st_size

    def read(self, folder: Path) -> Iterator[tuple[str, Tensor]]:
        (file,) = folder.glob("*.gguf")
        reader = GgufReader(file)
        return ((name, reader.read(name)) for name in reader.tensors)

    def _file(self) -> gguf_file.GgufFile:
        return gguf_file.GgufFile(self.source.config, self.tokenizer, self.kind, exportable("gguf"))


EXPORTERS: dict[str, type[Exporter]] = {
    exporter.name: exporter
    for exporter in (
        CompressedTensorsExporter,
        GptqExporter,
        AwqExporter,
        GgufExporter,
        GptOssExporter,
        ScullerExporter,
    )
}


def _mxfp4_fields(weight: QuantizedWeight, bias: Tensor) -> dict[str, Tensor]:
    blocks = pack_pairs(weight.levels).unflatten(1, (weight.scales.shape[1], -1))
    return {"blocks": blocks, "scales": mxfp4_exponents(weight.scales), "bias": bias}


def _check_widths(plan: LayerPlan, size: int, dimensions: Sequence[int]) -> str | None:
    if odd := plan.find_indivisible(size, dimensions):
        return f"it packs {size} weights together, and {odd.name} is {odd.width} wide"
    return None
