"""The programs that load exports, and what each of them refuses or misreads.

`benchmarks/readers` runs the real programs against these rules. SGLang's come from its source.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import nn
from transformers.pytorch_utils import Conv1D

from llm.export import transformers_probes
from llm.export.exporter import Exporter
from llm.weight_formats import ollama
from quantization.experts import UP
from quantization.float_grid import FloatGrid
from quantization.formats import compressed_tensors, gguf_templates
from quantization.formats.gguf_vocabulary import STOP_KEYS
from quantization.plan import INPUTS, OUTPUTS

TITLES = {
    "vllm": "vLLM",
    "transformers": "transformers",
    "sglang": "SGLang",
    "llama.cpp": "llama.cpp",
    "ollama": "Ollama",
    "sculler": "Sculler",
}
# What Marlin, the kernel of both servers for integer weights, takes. None is a whole channel.
_MARLIN_GROUPS = (None, 32, 64, 128)
_MARLIN_WIDTHS = {INPUTS: 128, OUTPUTS: 64}
_GROUP_KEYS = ("group_size", "weight_quant_method")
_INPUT_KEYS = ("quant_type", "act_quant_method", "ptq_step")


class Obstacle(NamedTuple):
    """Why a reader cannot load an export. `cause` is a clause, and `way_out` an instruction."""

    cause: str
    way_out: str
    # The settings that lead to it. With none of them given, it is due to the model.
    keys: tuple[str, ...] = ()


def obstacles(exporter: Exporter) -> dict[str, Obstacle]:
    """The first obstacle of each of the exporter's readers that has one."""
    found = {name: next(_RULES[name](exporter), None) for name in exporter.readers}
    return {name: obstacle for name, obstacle in found.items() if obstacle}


def _transformers(exporter: Exporter) -> Iterator[Obstacle]:
    plan, scheme = exporter.source.plan, exporter.scheme
    grid, general = scheme.grid, "Set export_format to compressed-tensors"
    if scheme.format in ("gptq", "awq"):
        if plan.has_experts:
            yield Obstacle("it would leave the MoE experts random", general, ("export_format",))
        if transformers_probes.needs_float_weights(plan, replaces_layers=True):
            cause = "this family's code needs some layers' float weights"
            if plan.has_conv1d:  # no other format holds those
                yield Obstacle(cause, "Put c_proj in skip_list_names")
            yield Obstacle(cause, general, ("export_format",))
        if any(type(layer) not in (nn.Linear, Conv1D) for layer in plan.rounded.values()):
            cause = "it would leave this family's own kind of linear layer random"
            yield Obstacle(cause, general, ("export_format",))
    if scheme.format != compressed_tensors.NAME:
        return
    kind = grid.name if isinstance(grid, FloatGrid) else "int"
    if exporter.args.is_mixed and transformers_probes.needs_float_weights(
        plan, replaces_layers=False
    ):
        cause = "it unpacks all of this family's layers as one type"
        yield Obstacle(cause, "Set quant_type instead", ("target_bits", "target_size_mb"))
    if plan.skips_dense_experts:
        cause = "it takes Llama 4's experts only if they are quantized"
        yield Obstacle(cause, "Remove them from skip_list_names", ("skip_list_names",))
    if plan.has_routed_experts:
        if kind in ("fp8_block", "nvfp4"):
            cause = f"it misreads MoE experts in {kind}"
            yield Obstacle(cause, "Use fp8, mxfp4 or integers", ("quant_type",))
        if kind == "int" and scheme.activations:
            cause = "it cannot load MoE experts in a8w8"
            yield Obstacle(cause, "Set quant_type to fp8 or weight_only_int8", _INPUT_KEYS)
        if not grid.symmetric:
            cause = "it cannot load MoE experts that have zero points"
            yield Obstacle(cause, "Remove symmetric", ("symmetric",))
    if not kind.startswith("fp8") and (name := transformers_probes.always_converted(plan)):
        cause = f"it drops this family's {name}, except under FP8"
        yield Obstacle(cause, "Set quant_type to fp8", ("quant_type",))


def _vllm(exporter: Exporter) -> Iterator[Obstacle]:
    plan, scheme = exporter.source.plan, exporter.scheme
    grid = scheme.grid
    if name := plan.partly_skipped():
        cause = f"it joins {name} with a layer that is skipped"
        yield Obstacle(cause, "Skip both or neither", ("skip_list_names",))
    for name in exporter.unconverted_floats():
        # It reads stacked experts, but only in the families that name their matrices as Llama does.
        if not plan.file_name(f"{name.rpartition('.')[0]}.0.{UP}").endswith(".up_proj"):
            yield Obstacle(f"it needs {name} in another layout than transformers does", "")
    if isinstance(grid, FloatGrid):
        return
    if scheme.format == "gptq" and not grid.symmetric:
        way_out = "Set export_format to awq or compressed-tensors"
        yield Obstacle("it takes no GPTQ file with zero points", way_out, ("symmetric",))
    if scheme.format in ("gptq", "awq") and plan.layers_with_float_experts():
        way_out = "Set export_format to compressed-tensors"
        yield Obstacle("it needs every MoE expert quantized", way_out, ("export_format",))
    if scheme.activations and (grid.group_size or not grid.symmetric):
        cause = "it takes a8w8 only with one symmetric scale for each channel"
        yield Obstacle(cause, "Remove group_size and symmetric", (*_GROUP_KEYS, "symmetric"))
    if scheme.activations == "static" and plan.has_experts:
        cause = "it takes no static input scales for MoE experts"
        yield Obstacle(cause, "Set quant_type to fp8 or weight_only_int8", _INPUT_KEYS)
    if (grid.bits == 8 or scheme.is_mixed) and not grid.symmetric:
        yield Obstacle(
            "its kernels take no zero points at 8 bits", "Remove symmetric", ("symmetric",)
        )
    # Slower kernels take some other groups, in a dense model.
    is_wide = (scheme.format, grid.bits, grid.group_size) == (compressed_tensors.NAME, 4, 256)
    has_other_kernel = (scheme.format == "awq" or is_wide) and not plan.has_experts
    if grid.group_size not in _MARLIN_GROUPS and not has_other_kernel:
        cause = f"its kernels take groups of 32, 64 or 128, not of {grid.group_size}"
        yield Obstacle(cause, "Set group_size to one of those, or to -1", ("group_size",))


def _sglang(exporter: Exporter) -> Iterator[Obstacle]:
    yield from _vllm(exporter)
    plan, scheme = exporter.source.plan, exporter.scheme
    if scheme.activations and plan.has_experts and not isinstance(scheme.grid, FloatGrid):
        yield Obstacle("it takes no MoE experts in a8w8", "Set quant_type to fp8")
    for dimension, size in _MARLIN_WIDTHS.items():
        if scheme.format == "gptq" and (odd := plan.find_indivisible(size, [dimension])):
            cause = (
                f"its GPTQ kernel needs widths that {size} divides, and {odd.name}'s is {odd.width}"
            )
            yield Obstacle(cause, "Set export_format to compressed-tensors")


def _llama_cpp(exporter: Exporter) -> Iterator[Obstacle]:
    if construct := gguf_templates.unsupported(exporter.tokenizer.chat_template):
        yield Obstacle(f"its Jinja has no {construct}", "Take that out of the chat template")
    if len(exporter.stops()) > len(STOP_KEYS):
        cause = f"it stops at no more than {len(STOP_KEYS)} tokens"
        yield Obstacle(cause, "Shorten eos_token_id in generation_config.json")


def _ollama(exporter: Exporter) -> Iterator[Obstacle]:
    if not ollama.has_go_form(exporter.tokenizer):
        cause = "the chat template treats some turns differently, which a Modelfile cannot hold"
        yield Obstacle(cause, "Tune with another template")


_RULES: dict[str, Callable[[Exporter], Iterator[Obstacle]]] = {
    "transformers": _transformers,
    "vllm": _vllm,
    "sglang": _sglang,
    "llama.cpp": _llama_cpp,
    "ollama": _ollama,
    "sculler": lambda exporter: iter(()),
}
