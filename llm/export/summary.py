"""What a run prints: its plan before it starts, and its size, errors and perplexity after."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from statistics import fmean

from llm.display import format_table
from llm.export.plan import ExportPlan
from llm.export.scores import CHECK_PREFIX, METRIC_PREFIXES
from llm.modeling.structure import is_tied
from quantization.layer_quantizer import Findings


def describe_plan(choices: ExportPlan) -> Iterator[str]:
    recipe, plan = choices.recipe, choices.plan
    if grid := recipe.grid:
        groups = f"groups of {grid.group_size}" if grid.group_size else "whole channels"
        inputs = f", with {recipe.activations} 8-bit inputs" * bool(recipe.activations)
        yield (
            f"{len(plan.rounded):,} layers go to {grid.bits} bits in {'a' * (not grid.symmetric)}"
            f"symmetric {groups}{inputs}. The format is {choices.format}."
        )
    if recipe.grid and (left := unquantized(choices)):
        yield f"These stay float: {_kinds(left)}."
    if choices.format == "gptq" and is_tied(plan.model):
        yield "The tied head is saved a second time, since auto-gptq would otherwise read zeros."


def unquantized(choices: ExportPlan) -> list[str]:
    plan, rounds_ends = choices.plan, choices.recipe.embedding_grid
    names = (name for name in plan.unquantized if name.startswith(plan.stack) or not rounds_ends)
    return list(map(plan.file_name, names))


def describe_findings(found: Findings) -> Iterator[str]:
    """The fallbacks. The record has every layer's name."""
    if found.unreached:
        yield (
            f"No calibration token reached {len(found.unreached):,} layers, which are rounded "
            f"plainly: {_kinds(sorted(found.unreached))}. More varied data would reach them."
        )
    if found.stochastic:
        yield (
            f"{len(found.stochastic):,} layers are rounded stochastically, since any other "
            "rounding would take them back to the quantized base and lose the adapter's update."
        )
    if raised := found.raised_damping:
        yield (
            f"GPTQ raised the damping of {len(raised):,} layers, up to {max(raised.values()):g}: "
            f"{_kinds(raised)}. More calibration data would avoid that."
        )


def describe_results(
    results: dict[str, float], found: Findings, was_trained: bool, checked: str | None
) -> Iterator[str]:
    if found.errors:
        measure = "output" if all("output" in each for each in found.errors.values()) else "weight"
        kinds: dict[str, dict[str, float]] = defaultdict(dict)
        for name, errors in found.errors.items():
            kinds[_kind(name)][name] = errors[measure]
        rows = [[f"Relative error of the {measure}", "mean", "worst", "in layer"]]
        for kind, errors in kinds.items():
            worst = max(errors, key=errors.__getitem__)
            where = ".".join(re.findall(r"(?<=\.)\d+(?=\.)", worst))
            rows.append([kind, f"{fmean(errors.values()):.2%}", f"{errors[worst]:.2%}", where])
        yield from [*format_table(rows), ""]
    size, before = results["size_bytes"], results["float_size_bytes"]
    yield f"Size: {before / 1e6:,.1f} MB -> {size / 1e6:,.1f} MB ({size / before:.0%})"
    labels = METRIC_PREFIXES | ({checked: CHECK_PREFIX} if checked else {})
    for split, prefix in labels.items():
        if (after := results.get(f"{prefix}_ppl")) is not None:
            before = results[f"float_{prefix}_ppl"]
            change = f"{before:.3f} -> {after:.3f} ({after / before - 1:+.1%})"
            yield f"Perplexity on {split}{', from the trained floats' * was_trained}: {change}"


def _kind(name: str) -> str:
    return re.sub(r"\.\d+\.", ".*.", name)


def _kinds(names: Iterable[str]) -> str:
    """Layers that differ in a number alone are named once, with their count."""
    alike = defaultdict(list)
    for name in names:
        alike[_kind(name)].append(name)
    return ", ".join(
        f"{kind} ({len(each)})" if each[1:] else each[0] for kind, each in alike.items()
    )
