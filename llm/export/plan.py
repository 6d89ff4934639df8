"""Chooses an export's format, grid and recipe, from the arguments and the model's shapes."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from llm.arguments import QuantArgument
from llm.errors import Faults, InputError
from llm.export import readers, transformers_probes
from llm.export.exporter import Exporter
from llm.export.formats import EXPORTERS, GptOssExporter
from llm.export.mixed_precision import MixedPrecision
from llm.export.source_model import SourceModel
from quantization.experts import has_biases
from quantization.float_grid import float_grid
from quantization.formats import compressed_tensors, sculler
from quantization.grid import Grid
from quantization.input_sites import InputSite, weight_matrix
from quantization.recipe import Gptq, Recipe, Shift, Smooth

_GROUP_SIZES = (128, 64, 32, 16, 8)
# The largest share of the weights that may stay float because its layers fit no group.
_MOST_UNFIT = 0.1
# The way to a standard format, for each method that needs an operation in front of a layer.
_WAY_TO_STANDARD_FORMAT = {
    "shift": "Remove shift, which needs a bias on both sides",
    "smooth": "Remove smooth_all_linears",
}


class ExportPlan:
    """What a run will do. Building one reads no weights, and raises any fault that shapes show."""

    def __init__(
        self,
        args: QuantArgument,
        source: SourceModel,
        tokenizer: Any,
        title: str,
        dtype: torch.dtype,
    ) -> None:
        """`dtype` is that of the weights that stay float."""
        self.args, self.source, self.layers = args, source, source.plan
        self.fallbacks = list(source.merger.fallbacks) if source.merger else []
        # gpt-oss is published with only its experts quantized, in a format of its own.
        self._is_gpt_oss_format = (
            args.float_type == "mxfp4" and self.layers.has_biased_experts and not args.export_format
        )
        if self._is_gpt_oss_format:
            args.quant_type = "mxfp4a16"
            self.layers.quantize_experts(lambda _, fused: True)
            self.layers.leave_float(
                [name for name in self.layers.rounded if ".experts." not in name]
            )
        elif args.readers and "transformers" not in args.readers:
            self.layers.quantize_experts(lambda _, fused: not has_biases(fused))
        Faults(self._skip_list_faults()).raise_any()
        self._choose_default_type()
        recipe = replace(_recipe_without_grid(args), dtype=dtype, vector_dtype=dtype)
        if args.smooths_by_default and not self._applies(self.layers.smoothed, recipe):
            recipe = replace(recipe, smooth=None)
        self.exporter = self._choose(
            [
                kind(
                    args, source, tokenizer, title, recipe, tuple(args.readers or kind.main_readers)
                )
                for kind in map(EXPORTERS.__getitem__, self._formats(recipe))
            ]
        )
        self.recipe = self.exporter.recipe
        if args.is_mixed:
            MixedPrecision(self.exporter)  # refuses a target that is out of reach
        self.fallbacks = list(dict.fromkeys([*self.fallbacks, *self._warnings()]))

    def unquantized(self) -> list[str]:
        """The matrices that stay float, by their names in the file."""
        names = (name for name in self.layers.unquantized if name not in self.recipe.grids)
        return list(map(self.layers.file_name, names))

    def types(self) -> dict[str, str]:
        """Each quantized matrix's type by its name in the file, if the types may differ."""
        names = [*self.layers.rounded, *self.recipe.grids] if self.recipe.grids else []
        tied = self.source.head.removesuffix(".weight") if self.source.is_tied else None
        grids = {name: self.recipe.grid_of(name) for name in names if name != tied}
        return {
            self.layers.file_name(name): getattr(grid, "name", f"int{grid.bits}")
            for name, grid in grids.items()
        }

    def _choose_default_type(self) -> None:
        """a8w8 is not the default of a model that transformers could not load in it."""
        args = self.args
        keys = ("quant_type", "act_quant_method", "ptq_step", "smooth", "smooth_all_linears")
        is_asked = any(map(args.was_given, keys)) or args.shift or args.do_qat
        if (
            not args.activations
            or is_asked
            or "transformers" not in (args.readers or ["transformers"])
        ):
            return
        if transformers_probes.converted_floats(self.layers) and not self.layers.skips_experts:
            args.quant_type, what = "fp8", "this family's usual files"
        elif self.layers.has_routed_experts:
            args.quant_type, what = "weight_only_int8", "MoE experts"
        else:
            return
        args.smooth = False  # it was on for a8w8's sake
        self.fallbacks.append(
            f"quant_type is {args.quant_type}, since transformers cannot load {what} in a8w8."
        )

    def _formats(self, recipe: Recipe) -> list[str]:
        """The formats to try, best first."""
        asked, named = self.args.export_format, set(self.args.readers or ()) - {"sculler"}
        if self.args.is_mixed and self.layers.has_conv1d:
            raise InputError(
                "This model's Conv1D layers need the gptq format, which has one type for all "
                "layers. Set quant_type in place of the target size."
            )
        for cause, way_out in self._nonstandard_parts(recipe):
            if self.args.is_mixed:
                raise InputError(f"Mixed precision needs a standard format: {cause}. {way_out}.")
            if asked or named:
                key, value = ("export_format", asked) if asked else ("readers", self.args.readers)
                raise InputError(f"{key} = {value!r}: {cause}. {way_out}, or remove {key}.")
            self.fallbacks.append(
                f"Only Sculler will load this export, and others will refuse it: {cause}, "
                f"which no standard loader does. {way_out}, for a standard one."
            )
            return [sculler.NAME]
        if self._is_gpt_oss_format:
            return [GptOssExporter.name]
        general = "gptq" if self.layers.has_conv1d else compressed_tensors.NAME
        return (
            [asked]
            if asked
            else list(dict.fromkeys([self._format_of_method() or general, general]))
        )

    def _choose(self, exporters: list[Exporter]) -> Exporter:
        """The first of those that the most readers load."""
        causes, found = {}, {}
        for exporter in exporters:
            if cause := exporter.check(self.layers):
                causes[exporter.name] = cause
                continue
            exporter.recipe = exporter.adapt(replace(exporter.recipe, grid=self._grid(exporter)))
            found[exporter.name] = readers.obstacles(exporter)
            for reader, obstacle in found[exporter.name].items():
                causes.setdefault(exporter.name, _cannot_load(reader, obstacle))
            if not found[exporter.name]:
                break
        first = exporters[0].name
        if not found:
            way_out = (
                "skip_list_names" if first == compressed_tensors.NAME else compressed_tensors.NAME
            )
            raise InputError(f"export_format = {first!r}: {causes[first]}. Use {way_out}.")
        name = min(found, key=lambda name: len(found[name]))
        if name != first:
            self.fallbacks.append(f"The export is {name}, not {first}: {causes[first]}.")
        chosen = next(each for each in exporters if each.name == name)
        return self._without_readers(chosen, found[name])

    def _without_readers(self, exporter: Exporter, found: dict[str, readers.Obstacle]) -> Exporter:
        """Refuses a setting that a reader cannot load. One that the model rules out is dropped."""
        args = self.args
        others = tuple(name for name in exporter.readers if name not in found) or ("sculler",)
        for reader, obstacle in found.items():
            problem = _cannot_load(reader, obstacle)
            if args.readers or any(map(args.was_given, obstacle.keys)):
                naming = f"readers to {','.join(others)}"
                way_out = f"{obstacle.way_out}, or set" if obstacle.way_out else "Set"
                raise InputError(f"{problem}. {way_out} {naming}.")
            way_out = obstacle.way_out or f"Set readers to {reader}"
            self.fallbacks.append(f"{problem}. {way_out}, if you need that.")
        return replace(exporter, readers=others) if found else exporter

    def _grid(self, exporter: Exporter) -> Grid | None:
        args, dtype = self.args, exporter.recipe.dtype
        if args.float_type:
            return self._float_grid(args.float_type, dtype)
        if not args.bits:
            return None
        group_size = exporter.group_size or self._group_size()
        symmetric = exporter.symmetric_by_default if args.symmetric is None else args.symmetric
        return Grid(args.bits, group_size, symmetric, exporter.scale_dtype or dtype)

    def _format_of_method(self) -> str | None:
        """The format that users of GPTQ or AWQ expect, where it may be possible."""
        args = self.args
        if args.activations or args.float_type or args.is_mixed or self.layers.has_conv1d:
            return None
        if self.args.do_gptq:
            return "gptq"
        return "awq" if self.args.do_awq and self.args.bits == 4 else None

    def _nonstandard_parts(self, recipe: Recipe) -> Iterator[tuple[str, str]]:
        """What no standard format can hold, each with the way to avoid it."""
        for method, layer in self.layers.unfoldable(recipe):
            yield (
                f"{method} needs a step of its own before {layer}",
                _WAY_TO_STANDARD_FORMAT[method],
            )
        if self.layers.has_conv1d and self.args.float_type:
            yield "Conv1D layers would hold small floats", "Choose an integer quant_type"
        if self.layers.has_conv1d and recipe.activations:
            yield "a8w8 has to round the inputs of Conv1D layers", "Round only the weights"

    def _warnings(self) -> Iterator[str]:
        layers, recipe = self.layers, self.recipe
        if recipe.grid and layers.layers_with_float_experts():
            yield f"MoE experts stay float, and they are most of the model: {self._why_float()}."
        for method, sites in {"shift": layers.shifted, "smooth": layers.smoothed}.items():
            if getattr(recipe, method) and not self._applies(sites, recipe):
                key = "do_awq" if method == "smooth" and self.args.smoothing == "awq" else method
                yield (
                    f"{key} does nothing, since we know no weight of this model to fold it into. "
                    f"{method}_all_linears would add steps of its own."
                )

    def _why_float(self) -> str:
        if self.layers.skips_experts:
            return "a layer's experts are skipped together"
        if self.layers.has_biased_experts:
            return "their readers take them only in MXFP4. Set quant_type to mxfp4"
        if self.layers.can_split_more:
            return "transformers cannot load this family's quantized. Set readers to vllm"
        return "they are not laid out as transformers' usual experts are"

    def _applies(self, sites: Callable[[int, Recipe], list[InputSite]], recipe: Recipe) -> bool:
        """Whether a method has an input to work on, in any decoder layer."""
        return any(sites(number, recipe) for number in range(len(self.layers.layers)))

    def _skip_list_faults(self) -> Iterator[str]:
        for name in self.layers.unmatched:
            yield f"skip_list_names: no layer's name holds {name!r:.60}. Check it, or remove it."
        if not self.layers.rounded:
            yield "No linear layer is left to quantize. Shorten skip_list_names, if it is set."

    def _float_grid(self, name: str, dtype: torch.dtype) -> Grid:
        """A few narrow layers, such as a DeltaNet's gates, stay float if they fit no group."""
        grid, layers = float_grid(name, dtype), self.layers
        shapes = {name: weight_matrix(layer).shape for name, layer in layers.rounded.items()}
        unfit = [name for name, shape in shapes.items() if not grid.fits(shape)]
        sizes = {name: shape.numel() for name, shape in shapes.items()}
        is_much = sum(sizes[name] for name in unfit) > _MOST_UNFIT * sum(sizes.values())
        if is_much or any(".experts." in name for name in unfit):
            largest = max(unfit, key=sizes.__getitem__)
            raise InputError(
                f"quant_type = {self.args.quant_type!r} has groups of {grid.group_size}, and "
                f"{layers.file_name(largest)} is {' x '.join(map(str, shapes[largest]))}. "
                "Use fp8, which fits any shape."
            )
        layers.leave_float(unfit)
        return grid

    def _group_size(self) -> int | None:
        args, sizes = self.args, self.layers.group_sizes()
        if not args.is_grouped:
            return None
        if args.group_size:
            if odd := self.layers.find_indivisible(args.group_size):
                fitting = "".join(f"{size}, " for size in sizes[:12])
                raise InputError(
                    f"group_size = {args.group_size} does not divide the {odd.width} inputs of "
                    f"{odd.name}. These fit every layer: {fitting}-1 for a whole channel."
                )
            return args.group_size
        size = next((size for size in _GROUP_SIZES if size in sizes), None)
        if odd := self.layers.find_indivisible(_GROUP_SIZES[0]):
            self.fallbacks.append(
                f"Groups are {f'of {size}' if size else 'whole channels'}, since "
                f"{_GROUP_SIZES[0]} does not divide the {odd.width} inputs of {odd.name}."
            )
        return size


def _cannot_load(reader: str, obstacle: readers.Obstacle) -> str:
    return f"{readers.TITLES[reader]} could not load the export, since {obstacle.cause}"


def _recipe_without_grid(args: QuantArgument) -> Recipe:
    steps = args.steps
    shift = smooth = gptq = None
    if args.shift:
        shift = Shift(steps["shift"], args.shift_all_linears, args.shift_sampler == "ema")
    if method := args.smoothing:
        pieces = range(
            1 if args.smooth_search_piece else args.smooth_k_piece, args.smooth_k_piece + 1
        )
        smooth = Smooth(
            steps["smooth"],
            args.smooth_all_linears,
            method,
            args.smooth_alpha,
            tuple(pieces),
            pools_batches=args.smooth_sampler == "multi_step",
            wherever_foldable=args.smooths_by_default and not args.was_given("smooth_all_linears"),
        )
    if args.do_gptq:
        gptq = Gptq(steps["gptq"], args.gptq_act_order, args.gptq_damping, args.gptq_correction)
    return Recipe(
        None,
        args.activations,
        shift,
        smooth,
        gptq,
        clip_batches=steps.get("clip", 0),
        scale_batches=steps.get("ptq", 0),
        scales_cover_max=args.act_quant_method == "abs_max" or bool(args.float_type),
    )
