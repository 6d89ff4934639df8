"""The formats that `quant` writes.

To add one, subclass `Exporter`, list it in `EXPORTERS`, and add its name to the choices of
`export_format` in `llm/arguments/quant.py`.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from transformers.integrations.awq import AWQ_SCALES_MAPPINGS

from llm.data.chat.templates import stop_tokens
from llm.export.exporter import Exporter, HuggingFaceExporter
from llm.families.table import exportable
from quantization.driver import Weights
from quantization.errors import QuantizationError
from quantization.formats import compressed_tensors, gguf_file, gptq, sculler
from quantization.grid import Grid
from quantization.plan import INPUTS, OUTPUTS, LayerPlan
from quantization.recipe import Recipe

_NO_CONV1D = "its readers do not replace Conv1D layers"
_NO_EXPERTS = "transformers would load it with random MoE experts"


class CompressedTensorsExporter(HuggingFaceExporter):
    name = compressed_tensors.NAME

    def check(self, plan: LayerPlan) -> str | None:
        return _NO_CONV1D if plan.has_conv1d else None


class GptqExporter(HuggingFaceExporter):
    name, scale_dtype = "gptq", torch.float16

    def check(self, plan: LayerPlan) -> str | None:
        if plan.has_experts:
            return _NO_EXPERTS
        return _check_widths(plan, 32 // (self.args.bits or 32), [OUTPUTS, INPUTS])

    def warnings(self, plan: LayerPlan) -> Iterable[str]:
        yield from super().warnings(plan)
        if self.args.symmetric is False:
            yield "vLLM's fast kernels take GPTQ only symmetric. export_format awq has zero points."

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
        if plan.has_conv1d or plan.has_experts:
            return _NO_CONV1D if plan.has_conv1d else _NO_EXPERTS
        # transformers expects AutoAWQ's `scales` weight on these families' activations.
        if plan.config.model_type in AWQ_SCALES_MAPPINGS:
            return "its readers disagree on this family's activations"
        return _check_widths(plan, 8, [OUTPUTS])


class ScullerExporter(HuggingFaceExporter):
    """Our own format, which holds any recipe. Only Sculler reads it."""

    name = sculler.NAME

    def warnings(self, plan: LayerPlan) -> Iterable[str]:
        return ()


class GgufExporter(Exporter):
    name, scale_dtype, group_size = gguf_file.NAME, torch.float16, gguf_file.BLOCK

    def check(self, plan: LayerPlan) -> str | None:
        try:
            self._file()
        except QuantizationError as error:
            return str(error)
        return _check_widths(plan, gguf_file.BLOCK, [INPUTS]) if self.args.bits else None

    def adapt(self, recipe: Recipe) -> Recipe:
        """llama.cpp wants float16 matrices and fp32 vectors. The embedding and head go to Q8_0."""
        q8_0 = Grid(8, gguf_file.BLOCK, True, torch.float16) if recipe.grid else None
        return replace(recipe, dtype=torch.float16, vector_dtype=torch.float32, embedding_grid=q8_0)

    def write(self, layers: Iterable[Weights], folder: Path) -> int:
        file, tensors = self._file(), (pair for layer in layers for pair in layer.items())
        file.write(tensors, self.source.plan.model, self.title, stop_tokens(self.tokenizer), folder)
        return (folder / file.name).stat().st_size

    def _file(self) -> gguf_file.GgufFile:
        return gguf_file.GgufFile(
            self.source.config, self.tokenizer, self.recipe.grid, exportable("gguf")
        )


EXPORTERS: dict[str, type[Exporter]] = {
    exporter.name: exporter
    for exporter in (
        CompressedTensorsExporter,
        GptqExporter,
        AwqExporter,
        GgufExporter,
        ScullerExporter,
    )
}


def _check_widths(plan: LayerPlan, size: int, dimensions: Sequence[int]) -> str | None:
    if odd := plan.find_indivisible(size, dimensions):
        return f"it packs {size} weights together, and {odd.name} is {odd.width} wide"
    return None
