"""Settles the format, the grid and the recipe, from the arguments and the model's shapes."""

import dataclasses
from collections.abc import Callable, Iterator

import torch
from transformers.integrations.awq import AWQ_SCALES_MAPPINGS

from llm.arguments import QuantArgument
from llm.errors import Faults, InputError
from quantization.formats import compressed_tensors, gguf_file, sculler
from quantization.formats.scheme import Scheme
from quantization.grid import Grid
from quantization.input_groups import InputGroup
from quantization.plan import LayerPlan
from quantization.recipe import Gptq, Recipe, Shift, Smooth

_GROUP_SIZES = (128, 64, 32, 16, 8)
_EXPLICIT = {
    "shift": "Remove shift, which needs a bias on both sides",
    "smooth": "Remove smooth_all_linears",
}


class ExportPlan:
    """Building one raises every fault that the shapes show. `dtype` is that of the floats."""

    def __init__(self, args: QuantArgument, plan: LayerPlan, dtype: torch.dtype) -> None:
        self.args, self.plan = args, plan
        self.fallbacks: list[str] = []
        Faults(self._skipping_faults()).raise_any()
        recipe = _methods(args)
        if args.smooths_by_default and not self._has_sites(plan.smoothed, recipe):
            recipe = dataclasses.replace(recipe, smooth=None)
        # Why no standard format will do, if none will.
        self.oddity = next(self._oddities(recipe), None)
        self.format = args.export_format or self._usual_format()
        Faults(self._format_faults()).raise_any()

        is_gguf = self.format == gguf_file.NAME
        symmetric = self.format != "awq" if args.symmetric is None else args.symmetric
        scale_dtype = (
            dtype if self.format in (compressed_tensors.NAME, sculler.NAME) else torch.float16
        )
        grid = args.bits and Grid(args.bits, self._group_size(), symmetric, scale_dtype)
        self.recipe = dataclasses.replace(
            recipe,
            grid=grid or None,
            dtype=torch.float16 if is_gguf else dtype,
            vector_dtype=torch.float32 if is_gguf else dtype,
            embedding_grid=Grid(8, gguf_file.BLOCK, True, torch.float16)
            if is_gguf and grid
            else None,
        )
        self.fallbacks += self._surprises()

    @property
    def scheme(self) -> Scheme:
        return Scheme(self.format, self.recipe.grid or Grid(16), self.recipe.activations)

    def _surprises(self) -> Iterator[str]:
        args, plan, recipe = self.args, self.plan, self.recipe
        if recipe.grid and any(".experts." in name for name in plan.unquantized):
            cause = (
                "a layer's experts are skipped together"
                if plan.skips_experts
                else "we cannot split them"
            )
            yield f"MoE experts stay float, since {cause}. They are most of the model."
        if self.format not in (sculler.NAME, gguf_file.NAME) and (name := plan.partly_skipped()):
            yield f"vLLM will refuse this export: it joins {name} with a layer that is skipped."
        if self.format == "gptq" and args.symmetric is False:
            yield "vLLM's fast kernels take GPTQ only symmetric. export_format awq has zero points."
        for switch, sites in {"shift": plan.shifted, "smooth": plan.smoothed}.items():
            if getattr(recipe, switch) and not self._has_sites(sites, recipe):
                name = "do_awq" if switch == "smooth" and args.smoothing == "awq" else switch
                yield (
                    f"{name} does nothing, since we know no weight of this model to fold it into. "
                    f"{switch}_all_linears would add steps of its own."
                )

    def _has_sites(self, sites: Callable[[int, Recipe], list[InputGroup]], recipe: Recipe) -> bool:
        return any(sites(number, recipe) for number in range(len(self.plan.layers)))

    def _skipping_faults(self) -> Iterator[str]:
        for name in self.plan.unmatched:
            yield f"skip_list_names: no layer's name holds {name!r:.60}. Check it, or remove it."
        if not self.plan.rounded:
            yield "No linear layer is left to quantize. Shorten skip_list_names, if it is set."

    def _oddities(self, recipe: Recipe) -> Iterator[tuple[str, str]]:
        for switch, layer in self.plan.explicit_steps(recipe):
            yield f"{switch} needs a step of its own before {layer}", _EXPLICIT[switch]
        if self.plan.has_conv1d and recipe.activations:
            yield "a8w8 has to round the inputs of Conv1D layers", "Round only the weights"

    def _usual_format(self) -> str:
        args = self.args
        if self.oddity:
            self.fallbacks.append(
                f"Only Sculler will load this export, and others will refuse it: {self.oddity[0]}, "
                f"which no standard loader does. {self.oddity[1]}, for a standard one."
            )
            return sculler.NAME
        if self.plan.has_conv1d:
            return "gptq"
        wanted = "gptq" if args.do_gptq else "awq" if args.do_awq and args.bits == 4 else None
        if not wanted or args.activations:
            return compressed_tensors.NAME
        if obstacle := self._obstacle(wanted):
            self.fallbacks.append(
                f"The export is {compressed_tensors.NAME}, not {wanted}: {obstacle}."
            )
        return compressed_tensors.NAME if obstacle else wanted

    def _format_faults(self) -> Iterator[str]:
        subject = f"export_format = {self.format!r}"
        if self.oddity and self.format != sculler.NAME:
            yield f"{subject}: {self.oddity[0]}. {self.oddity[1]}, or remove export_format."
        elif obstacle := self._obstacle(self.format):
            other = "gptq" if self.plan.has_conv1d else compressed_tensors.NAME
            way_out = "Use skip_list_names" if other == self.format else f"Use {other}"
            yield f"{subject}: {obstacle}. {way_out}."

    def _obstacle(self, form: str) -> str | None:
        if self.plan.has_conv1d and form in ("awq", compressed_tensors.NAME):
            return "its readers do not replace Conv1D layers"
        if self.plan.has_experts and form in ("gptq", "awq"):
            return "transformers would load it with random MoE experts"
        # transformers expects AutoAWQ's `scales` weight on these families' activations.
        if form == "awq" and self.plan.config.model_type in AWQ_SCALES_MAPPINGS:
            return "its readers disagree on this family's activations"
        size = gguf_file.BLOCK if form == gguf_file.NAME else 32 // (self.args.bits or 32)
        sides = {"gptq": (0, 1), "awq": (0,), gguf_file.NAME: (1,) * bool(self.args.bits)}
        if find_indivisible := self.plan.find_indivisible(size, sides.get(form, ())):
            return f"it packs {size} weights together, and {find_indivisible[0]} is {find_indivisible[1]} wide"
        return None

    def _group_size(self) -> int | None:
        args, sizes = self.args, self.plan.group_sizes()
        if self.format == gguf_file.NAME:
            return gguf_file.BLOCK
        if not args.is_grouped:
            return None
        if args.group_size:
            if find_indivisible := self.plan.find_indivisible(args.group_size):
                fitting = "".join(f"{size}, " for size in sizes[:12])
                raise InputError(
                    f"group_size = {args.group_size} does not divide the {find_indivisible[1]} inputs of "
                    f"{find_indivisible[0]}. These fit every layer: {fitting}-1 for a whole channel."
                )
            return args.group_size
        size = next((size for size in _GROUP_SIZES if size in sizes), None)
        if find_indivisible := self.plan.find_indivisible(_GROUP_SIZES[0]):
            self.fallbacks.append(
                f"Groups are {f'of {size}' if size else 'whole channels'}, since "
                f"{_GROUP_SIZES[0]} does not divide the {find_indivisible[1]} inputs of {find_indivisible[0]}."
            )
        return size


def _methods(args: QuantArgument) -> Recipe:
    steps = args.steps
    shift = smooth = gptq = None
    if args.shift:
        shift = Shift(steps["shift"], args.shift_all_linears, args.shift_sampler == "ema")
    if method := args.smoothing:
        pieces = range(
            1 if args.smooth_search_piece else args.smooth_k_piece, args.smooth_k_piece + 1
        )
        pools_batches = args.smooth_sampler == "multi_step"
        smooth = Smooth(
            steps["smooth"],
            args.smooth_all_linears,
            method,
            args.smooth_alpha,
            tuple(pieces),
            pools_batches,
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
        scales_cover_max=args.act_quant_method == "abs_max",
    )
