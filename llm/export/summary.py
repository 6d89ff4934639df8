"""What a run prints: its plan before it starts, and its size, errors and perplexity after."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from statistics import fmean

from llm.display import format_table
from llm.export.plan import ExportPlan
from llm.export.readers import TITLES
from llm.export.scores import CHECK_PREFIX, METRIC_PREFIXES
from quantization.layer_quantizer import Findings


def describe_plan(plan: ExportPlan) -> Iterator[str]:
    recipe = plan.recipe
    if grid := recipe.grid:
        symmetry = "symmetric" if grid.symmetric else "asymmetric"
        groups = f"groups of {grid.group_size}" if grid.group_size else "whole channels"
        kind = f"{grid.bits} bits in {symmetry} {groups}"
        inputs = f", with {recipe.activations} 8-bit inputs" if recipe.activations else ""
        if float_type := plan.args.float_type:
            kind, inputs = float_type, ", and so do their inputs" if recipe.activations else ""
        start = f"{len(plan.layers.rounded):,} layers go to {kind}{inputs}."
        if plan.args.is_mixed:
            start = f"{len(plan.layers.rounded):,} layers get types that suit their sensitivity."
        elif recipe.grids:
            start = describe_types(plan)
        yield f"{start} The format is {plan.exporter.name}."
        if names := plan.unquantized():
            yield f"These stay float: {_kinds(names)}."
    yield f"It is for {' and '.join(TITLES[name] for name in plan.exporter.readers)}."
    if plan.exporter.name == "gptq" and plan.source.is_tied:
        yield "The tied head is saved a second time, since auto-gptq would otherwise read zeros."


def describe_types(plan: ExportPlan) -> str:
    counts = Counter(plan.types().values()).most_common()
    return f"The matrices' types are {', '.join(f'{name} ({count:,})' for name, count in counts)}."


def describe_findings(found: Findings) -> Iterator[str]:
    """The fallbacks that were taken while quantizing. `run.json` names every layer."""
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
        rows = [[f"Relative error of the {measure}", "mean", "worst", "in layer"]]
        for kind, names in _by_kind(found.errors).items():
            errors = {name: found.errors[name][measure] for name in names}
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
            start = ", from the trained floats" if was_trained else ""
            yield f"Perplexity on {split}{start}: {change}"
            kl, agreement = results[f"{prefix}_kl"], results[f"{prefix}_top_token_agreement"]
            yield f"KL divergence on {split}: {kl:.4f}, with the same top token for {agreement:.1%}"


def _by_kind(names: Iterable[str]) -> dict[str, list[str]]:
    """Groups the layer names that differ only in a number."""
    groups = defaultdict(list)
    for name in names:
        groups[re.sub(r"\.\d+\.", ".*.", name)].append(name)
    return groups


def _kinds(names: Iterable[str]) -> str:
    """Lists layer names. Those that differ only in a number appear once, with their count."""
    return ", ".join(
        f"{kind} ({len(each)})" if len(each) > 1 else each[0]
        for kind, each in _by_kind(names).items()
    )
