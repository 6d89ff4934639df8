"""How to quantize a model."""

import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Literal

from llm.arguments import limits
from llm.arguments.base import Arguments, option

QUANT_SWITCHES = ("do_ptq", "do_gptq", "do_awq", "do_qat")
_BITS = {"a8w8": 8, "weight_only_int8": 8, "weight_only_int4": 4, "float16": None}
_PER_CHANNEL = "abs_max_channel_wise"
_PIECEWISE = ("smooth_sampler", "smooth_k_piece", "smooth_search_piece")
_GRID = ("weight_quant_method", "group_size", "symmetric", "skip_list_names")


@dataclass(kw_only=True)
class QuantArgument(Arguments):
    """Quantization. A `*_step` counts batches of `per_device_train_batch_size` examples."""

    do_ptq: bool = option(False, "Round each weight to its nearest level.")
    do_gptq: bool = option(False, "GPTQ: let a layer's other weights make up for each rounding.")
    do_awq: bool = option(False, "AWQ: first scale up the weights that meet large inputs.")
    do_qat: bool = option(False, "Train with the rounding simulated, and then export.")

    quant_type: str = option(
        "a8w8",
        "`a8w8` rounds inputs too, and `float16` is for GGUF. Unset: `weight_only_int4` under GPTQ "
        "or AWQ, or in their formats or GGUF.",
        tuple(_BITS),
    )
    export_format: str | None = option(
        None,
        "Unset: `gptq` under `do_gptq`, `awq` under `do_awq`, and otherwise, or where those cannot "
        "hold the result, `compressed-tensors`.",
        ("gptq", "awq", "compressed-tensors", "gguf"),
    )
    weight_quant_method: str = option(
        _PER_CHANNEL,
        "A scale for each output channel, or for each group. Unset: `groupwise` at 4 bits.",
        (_PER_CHANNEL, "groupwise"),
    )
    group_size: int | None = option(
        None,
        "Weights that share a scale; -1 is a whole channel. Unset: 128, or the largest power of "
        "two that divides every width.",
        at_least=-1,
    )
    symmetric: bool | None = option(
        None, "False gives each group a zero point. Unset: true, but for the `awq` format."
    )
    act_quant_method: str = option(
        "avg",
        "The inputs' range under `a8w8`: the mean of the examples' largest, the largest of all, or "
        "each token's own as it comes. Unset: `dynamic`, unless `ptq_step` is set.",
        ("avg", "abs_max", "dynamic"),
    )
    ptq_step: int = option(32, "Batches that set those static ranges.", at_least=1)
    skip_list_names: list[str] | None = option(
        None, "Layers stay float if their name holds one of these, such as `down_proj`."
    )
    auto_clip: bool = option(False, "Search each group for the clipped range that rounds best.")
    autoclip_step: int = option(8, "Its batches. Under GPTQ it uses GPTQ's.", at_least=1)

    shift: bool = option(False, "Centre the inputs that come from a norm.")
    shift_all_linears: bool = option(False, "Centre every linear layer's.")
    shift_sampler: str = option(
        "ema", "The centre: each channel's mean, or the middle of its range.", ("ema", "none")
    )
    shift_step: int = option(32, "Its batches.", at_least=1)

    smooth: bool = option(
        False,
        "SmoothQuant: move the size of a norm's outputs into the weights. Unset: under `a8w8`, "
        "smooth every input whose scales fold into a weight.",
    )
    smooth_all_linears: bool = option(False, "Smooth every linear layer's inputs.")
    smooth_alpha: float = option(0.5, "How much of that size moves.", at_least=0, at_most=1)
    smooth_step: int = option(32, "Its batches.", at_least=1)
    smooth_piecewise_search: bool = option(
        False, "Cluster the channels by size, and search for each cluster's scales."
    )
    smooth_k_piece: int = option(3, "The clusters.", at_least=1, at_most=64)
    smooth_search_piece: bool = option(False, "Try fewer clusters too.")
    smooth_sampler: str = option(
        "none", "That search samples the last batch, or all.", ("none", "multi_step")
    )
    awq_step: int = option(8, "AWQ's batches. Unset: `smooth_step`, if that is set.", at_least=1)

    gptq_step: int = option(8, "GPTQ's batches.", at_least=1)
    gptq_act_order: bool = option(True, "Round the weights of the largest inputs first.")
    gptq_damping: float = option(
        0.01,
        "Added to the Hessian's diagonal, as a share of its mean. It rises if it must.",
        above=0,
        at_most=limits.MAX_FACTOR,
    )
    gptq_correction: bool = option(
        False, "Aim at the float model's outputs, so a layer makes up for those before it too."
    )

    max_perplexity_ratio: float = option(
        1.5,
        "Fail if the export's perplexity is more than this many times its source's. 0 skips the "
        "check.",
        at_least=0,
        at_most=limits.MAX_FACTOR,
    )

    def _resolve(self) -> Iterator[str]:
        wants_four = self.do_gptq or self.do_awq or self.export_format in ("gptq", "awq", "gguf")
        if wants_four and not self.is_set("quant_type"):
            self.quant_type = "weight_only_int4"
        if self.quantizes and self.quant_type == "a8w8":
            # `ptq_step` has no meaning but for static ranges, so it asks for them.
            if not (self.was_given("act_quant_method") or self.was_given("ptq_step")):
                self.act_quant_method = "dynamic"
            if not (self.was_given("smooth") or self.do_awq or self.do_qat):
                self.smooth = True
        if self.group_size is None and not self.is_set("weight_quant_method"):
            is_grouped = self.bits == 4 or self.export_format == "gguf"
        elif self.group_size is None:
            is_grouped = self.weight_quant_method == "groupwise"
        else:
            is_grouped = self.group_size > 0
        method = "groupwise" if is_grouped else _PER_CHANNEL
        if self.is_set("weight_quant_method") and method != self.weight_quant_method:
            yield "group_size and weight_quant_method contradict each other. Keep one."
        self.weight_quant_method = method
        if self.group_size in (0, 1):
            yield f"group_size = {self.group_size}: must be at least 2, or -1 for a whole channel."
        if "" in (self.skip_list_names or ()):
            yield "skip_list_names has an empty name, which would skip every layer. Remove it."
        if self.quantizes:
            yield from self._method_faults()
            yield from self._format_faults()

    def _method_faults(self) -> Iterator[str]:
        searches = ("do_gptq", "do_awq", "auto_clip", "shift", "smooth")
        if self.do_qat and (
            other := next(filter(self.is_non_default, ("do_ptq", *searches)), None)
        ):
            yield f"do_qat exports just the rounding that it trained for. Remove it, or {other}."
        if not self.bits and (
            other := next(filter(self.is_non_default, ("do_qat", *searches)), None)
        ):
            yield f"quant_type = 'float16' rounds nothing. Choose another, or remove {other}."

    def _format_faults(self) -> Iterator[str]:
        form, subject = self.export_format, f"export_format = {self.export_format!r}"
        if not self.bits and form != "gguf":
            yield "quant_type = 'float16' is for export_format gguf. `sculler merge` saves floats."
        if form in ("gptq", "awq", "gguf") and self.activations:
            yield f"{subject} holds weights alone, and a8w8 needs more. Use compressed-tensors."
        elif form == "awq" and self.bits == 8:
            yield f"{subject} has only 4 bits. Use gptq or compressed-tensors."
        if form != "gguf":
            return
        is_other = self.group_size not in (None, 32) or not self.is_grouped
        if self.bits and (is_other or self.symmetric is False):
            yield f"{subject} has symmetric groups of 32. Remove the keys that ask for others."
        if importlib.util.find_spec("gguf") is None:
            yield f"{subject} needs gguf, which is not installed. Run `pip install gguf`."

    @property
    def quantizes(self) -> bool:
        return any(getattr(self, name) for name in QUANT_SWITCHES)

    @property
    def bits(self) -> int | None:
        return _BITS[self.quant_type]

    @property
    def is_grouped(self) -> bool:
        return self.weight_quant_method == "groupwise"

    @property
    def activations(self) -> Literal["static", "dynamic"] | None:
        if self.quant_type != "a8w8":
            return None
        return "dynamic" if self.act_quant_method == "dynamic" else "static"

    @property
    def smoothing(self) -> Literal["formula", "piecewise", "awq"] | None:
        """What chooses the scales. As upstream, the piecewise search wins over AWQ."""
        if self.smooth and self.smooth_piecewise_search:
            return "piecewise"
        return "awq" if self.do_awq else "formula" if self.smooth else None

    @property
    def smooths_by_default(self) -> bool:
        return self.smooth and not self.was_given("smooth")

    @property
    def needs_calibration_data(self) -> bool:
        """SmoothQuant's formula needs only each channel's size, which any text shows."""
        return bool(self.steps.keys() - ({"smooth"} if self.smoothing == "formula" else set()))

    @property
    def steps(self) -> dict[str, int]:
        """The batches of each part of the run that calibrates."""
        is_awq = self.smoothing == "awq"
        follows_smooth = self.is_set("smooth_step") and not self.is_set("awq_step")
        scaling = self.awq_step if is_awq and not follows_smooth else self.smooth_step
        steps = {
            "shift": self.shift * self.shift_step,
            "smooth": bool(self.smoothing) * scaling,
            "clip": self.auto_clip * (self.gptq_step if self.do_gptq else self.autoclip_step),
            "gptq": self.do_gptq * self.gptq_step,
            "ptq": (self.activations == "static") * self.ptq_step,
        }
        return {name: count for name, count in steps.items() if count}

    def unused(self) -> Iterator[tuple[str, str]]:
        reasons: dict[str, str] = {}

        def unless(applies: object, reason: str, *names: str) -> None:
            if not applies:
                reasons.update(dict.fromkeys(names, reason))

        smoothing, gptq = self.smoothing, ("act_order", "damping", "correction", "step")
        unless(self.bits, "float16 rounds nothing", *_GRID)
        unless(self.activations == "static", "no input range is calibrated", "ptq_step")
        unless(self.activations, "only weights are rounded", "act_quant_method")
        unless(not self.do_gptq, "under GPTQ, the clip search uses gptq_step", "autoclip_step")
        unless(self.auto_clip, "auto_clip is off", "autoclip_step")
        unless(self.do_gptq, "do_gptq is off", *(f"gptq_{name}" for name in gptq))
        unless(self.shift, "shift is off", "shift_all_linears", "shift_sampler", "shift_step")
        unless(smoothing == "piecewise", "there is no piecewise search", *_PIECEWISE)
        unless(smoothing != "piecewise", "the piecewise search sets the scales instead", "do_awq")
        unless(smoothing == "awq", "AWQ does not run", "awq_step")
        unless(smoothing != "awq", "AWQ sets the scales", "smooth_alpha")
        unless(smoothing != "awq" or not self.is_set("awq_step"), "awq_step is set", "smooth_step")
        unless(smoothing, "smooth is off", "smooth_all_linears", "smooth_alpha", "smooth_step")
        unless(self.smooth, "smooth is off", "smooth_piecewise_search")
        unless(self.quantizes, "nothing is quantized", *(field.name for field in fields(self)))
        for name, reason in reasons.items():
            is_off = getattr(self, name) is False and not self.is_non_default(name)
            if (
                self.was_given(name)
                and not is_off
                and (self.quantizes or self.is_non_default(name))
            ):
                yield name, reason
