"""How to quantize a model."""

import importlib.util
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

from llm.arguments import limits
from llm.arguments.base import Arguments, UnusedReasons, option

QUANT_SWITCHES = ("do_ptq", "do_gptq", "do_awq", "do_qat")
_BITS = {"a8w8": 8, "weight_only_int8": 8, "weight_only_int4": 4, "float16": None}
# The types of small floats: their bits, and how the range of a layer's input is found.
FLOAT_TYPES: dict[str, tuple[int, Literal["static", "dynamic"] | None]] = {
    "fp8": (8, "dynamic"),
    "fp8_block": (8, "dynamic"),
    "nvfp4": (4, "static"),
    "nvfp4a16": (4, None),
    "mxfp4": (4, "dynamic"),
    "mxfp4a16": (4, None),
}
_BITS |= {name: bits for name, (bits, _) in FLOAT_TYPES.items()}
_GGUF_READERS = ("llama.cpp", "ollama")
_PER_CHANNEL = "abs_max_channel_wise"
# llama.cpp's names, with the bits of most layers.
GGUF_TYPES = {
    **dict.fromkeys(("iq4_xs", "iq4_nl", "q4_0", "q4_k", "q4_k_m"), 4),
    **dict.fromkeys(("q5_0", "q5_1", "q5_k", "q5_k_m"), 5),
    "q6_k": 6,
    "q8_0": 8,
}
_BITS |= GGUF_TYPES
_GROUP_KEYS = ("weight_quant_method", "group_size", "symmetric")
_PIECEWISE = ("smooth_sampler", "smooth_k_piece", "smooth_search_piece")
_GRID = (*_GROUP_KEYS, "skip_list_names")


def implies_ptq(given: Mapping[str, Any]) -> bool:
    """Whether the keys given to `quant` say what to write, and leave only the method open."""
    names_type = str(given.get("quant_type")).lower() in ("float16", *GGUF_TYPES)
    names_size = given.get("target_bits") or given.get("target_size_mb")
    return bool(names_type or names_size) and not any(map(given.get, QUANT_SWITCHES))


@dataclass(kw_only=True)
class QuantArgument(Arguments):
    """Quantization. A calibration batch has `per_device_train_batch_size` examples."""

    do_ptq: bool = option(
        False, "Post-training quantization: round each weight to the nearest level."
    )
    do_gptq: bool = option(
        False,
        "Quantize with GPTQ, which adjusts a layer's remaining weights to make up for each "
        "rounding error.",
    )
    do_awq: bool = option(
        False,
        "Quantize with AWQ, which scales up the weights of large activations before rounding.",
    )
    do_qat: bool = option(
        False, "Quantization-aware training: train with simulated rounding, and then export."
    )

    quant_type: str = option(
        "a8w8",
        "What to quantize. `a8w8` is 8-bit weights and activations, and `float16` is only for "
        "GGUF. `fp8`, `fp8_block`, `nvfp4` and `mxfp4` round weights and activations to small "
        "floats, and with `a16` only the weights. Those from `iq4_xs` on are llama.cpp's, and "
        "write GGUF. The default becomes `iq4_nl` for the `gguf` format, and otherwise "
        "`weight_only_int4` with GPTQ or AWQ, or with the `gptq` or `awq` format.",
        tuple(_BITS),
    )
    export_format: str | None = option(
        None,
        "The format to save. If unset, `gptq` with `do_gptq` and `awq` with `do_awq`. Otherwise, "
        "or if that format cannot hold the result, `compressed-tensors`.",
        ("gptq", "awq", "compressed-tensors", "gguf"),
    )
    readers: list[str] | None = option(
        None,
        "The programs that must load the export. A setting that one of them cannot read is "
        "refused. If unset, `llama.cpp` and `ollama` for GGUF, and otherwise `vllm` and "
        "`transformers`.",
        ("vllm", "transformers", "sglang", *_GGUF_READERS, "sculler"),
    )
    target_bits: float | None = option(
        None,
        "Mixed precision: choose each layer's type from its measured sensitivity, so that the "
        "quantized weights take at most this many bits each on average, with their scales.",
        above=0,
        at_most=16,
    )
    target_size_mb: float | None = option(
        None,
        "Mixed precision, as with `target_bits`, so that the files of weights take at most this "
        "many megabytes.",
        above=0,
        at_most=10**7,
    )
    sensitivity_step: int = option(
        2, "The number of calibration batches for measuring the layers' sensitivity.", at_least=1
    )
    weight_quant_method: str = option(
        _PER_CHANNEL,
        "Use one scale per output channel, or one per group of weights. The default becomes "
        "`groupwise` at 4 bits.",
        (_PER_CHANNEL, "groupwise"),
    )
    group_size: int | None = option(
        None,
        "The number of weights that share one scale, or -1 for a whole channel. If unset, 128, or "
        "else the largest power of two that divides every layer's width.",
        at_least=-1,
    )
    symmetric: bool | None = option(
        None,
        "If false, each group also gets a zero point. If unset, true except for the `awq` format.",
    )
    act_quant_method: str = option(
        "avg",
        "How `a8w8` finds the range of activations: the mean of each example's maximum (`avg`), "
        "the overall maximum (`abs_max`), or per token at run time (`dynamic`). The default "
        "becomes `dynamic` unless `ptq_step` is set.",
        ("avg", "abs_max", "dynamic"),
    )
    ptq_step: int = option(
        32, "The number of calibration batches for static activation ranges.", at_least=1
    )
    skip_list_names: list[str] | None = option(
        None, "Do not quantize layers whose name contains one of these, such as `down_proj`."
    )
    auto_clip: bool = option(
        False,
        "Search for the clipping range that gives each group of weights the smallest error. The "
        "default becomes true below 8 bits, with GPTQ or one of llama.cpp's types.",
    )
    autoclip_step: int = option(
        8,
        "The number of calibration batches for `auto_clip`. With GPTQ, `gptq_step` is used "
        "instead.",
        at_least=1,
    )

    shift: bool = option(
        False, "Center the activations that come from a normalization layer (Outlier Suppression+)."
    )
    shift_all_linears: bool = option(False, "With `shift`, center the input of every linear layer.")
    shift_sampler: str = option(
        "ema",
        "How `shift` finds each channel's center: its mean (`ema`) or the middle of its range "
        "(`none`).",
        ("ema", "none"),
    )
    shift_step: int = option(32, "The number of calibration batches for `shift`.", at_least=1)

    smooth: bool = option(
        False,
        "SmoothQuant: move outliers from the outputs of normalization layers into the weights. If "
        "unset, `a8w8` smooths every input whose scales can be folded into a weight.",
    )
    smooth_all_linears: bool = option(
        False, "With `smooth`, smooth the input of every linear layer."
    )
    smooth_alpha: float = option(
        0.5,
        "SmoothQuant's migration strength: how much of an activation's magnitude moves into the "
        "weights.",
        at_least=0,
        at_most=1,
    )
    smooth_step: int = option(32, "The number of calibration batches for `smooth`.", at_least=1)
    smooth_piecewise_search: bool = option(
        False,
        "With `smooth`, cluster the channels by magnitude and search for the best scales of each "
        "cluster.",
    )
    smooth_k_piece: int = option(
        3, "The number of clusters in the piecewise search.", at_least=1, at_most=64
    )
    smooth_search_piece: bool = option(
        False, "In the piecewise search, also try every smaller number of clusters."
    )
    smooth_sampler: str = option(
        "none",
        "Whether the piecewise search samples the last batch (`none`) or all batches "
        "(`multi_step`).",
        ("none", "multi_step"),
    )
    awq_step: int = option(
        8,
        "The number of calibration batches for AWQ. If only `smooth_step` is set, that is used.",
        at_least=1,
    )

    gptq_step: int = option(8, "The number of calibration batches for GPTQ.", at_least=1)
    gptq_act_order: bool = option(
        True, "GPTQ's activation order: quantize the weights with the largest activations first."
    )
    gptq_damping: float = option(
        0.4,
        "GPTQ enlarges the Hessian's diagonal by this fraction. Less damping fits the calibration "
        "text more closely, and other text less well. It is raised automatically if the Hessian "
        "is still singular.",
        above=0,
        at_most=limits.MAX_FACTOR,
    )
    gptq_correction: bool = option(
        False,
        "Make GPTQ match the unquantized model's outputs, so that each layer also corrects the "
        "errors of earlier layers. The default becomes true below 8 bits.",
    )

    max_perplexity_ratio: float = option(
        1.5,
        "Fail if the quantized model's perplexity is more than this many times the original's. 0 "
        "skips the check.",
        at_least=0,
        at_most=limits.MAX_FACTOR,
    )

    def _resolve(self) -> Iterator[str]:
        if not self.export_format and set(self.readers or ()) & set(_GGUF_READERS):
            self.export_format = "gguf"
        wants_four = self.do_gptq or self.do_awq or self.export_format in ("gptq", "awq", "gguf")
        if (wants_four or self.is_mixed) and not self.is_set("quant_type"):
            # QAT and the keys for groups describe evenly spaced levels.
            is_even = self.do_qat or any(map(self.was_given, _GROUP_KEYS))
            is_gguf = self.export_format == "gguf" and (self.is_mixed or not is_even)
            self.quant_type = "iq4_nl" if is_gguf else "weight_only_int4"
        if self.quant_type in GGUF_TYPES:
            self.export_format = self.export_format or "gguf"
            # It does the work of llama.cpp's importance matrix.
            if (
                self.quantizes
                and self.bits != 8
                and not (self.do_qat or self.was_given("auto_clip"))
            ):
                self.auto_clip = True
        if self.do_gptq and (self.bits or 16) < 8:
            for key in ("auto_clip", "gptq_correction"):
                setattr(self, key, getattr(self, key) or not self.was_given(key))
        if self.quantizes and self.quant_type == "a8w8":
            # `ptq_step` has no meaning but for static ranges, so it asks for them.
            if not (self.was_given("act_quant_method") or self.was_given("ptq_step")):
                self.act_quant_method = "dynamic"
            if not (self.was_given("smooth") or self.do_awq or self.do_qat):
                self.smooth = True
        if self.group_size is None and not self.is_set("weight_quant_method"):
            is_grouped = self._is_grouped_by_default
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
        if self.quantizes and self.is_mixed:
            yield from self._mix_faults()

    def _mix_faults(self) -> Iterator[str]:
        key = "target_bits" if self.target_bits else "target_size_mb"
        if self.target_bits and self.target_size_mb:
            yield "target_bits and target_size_mb each set the size. Keep one."
        if self.was_given("quant_type"):
            yield f"{key} chooses each layer's type. Remove it, or quant_type."
        if self.do_qat:
            yield f"do_qat trains for one type of layer. Remove it, or {key}."
        if self.export_format in ("gptq", "awq"):
            yield (
                f"export_format = {self.export_format!r} has one type for all layers, and {key} "
                "mixes types. Use compressed-tensors or gguf."
            )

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
        for reader in self.readers or ():
            if reader != "sculler" and (reader in _GGUF_READERS) != (form == "gguf"):
                yield f"{subject} is not written for {reader}. Remove it from readers."
        if not self.bits and form != "gguf":
            yield "quant_type = 'float16' is for export_format gguf. `sculler merge` saves floats."
        if self.float_type:
            if form not in (None, "compressed-tensors"):
                yield f"{subject} cannot hold {self.quant_type}. Use compressed-tensors."
            for key in filter(self._changes_groups, ("group_size", "weight_quant_method")):
                yield f"quant_type = {self.quant_type!r} has groups of its own. Remove {key}."
            if self.symmetric is False:
                yield f"quant_type = {self.quant_type!r} has no zero points. Remove symmetric."
        elif form in ("gptq", "awq", "gguf") and self.activations:
            yield f"{subject} holds weights alone, and a8w8 needs more. Use compressed-tensors."
        elif form == "awq" and self.bits == 8:
            yield f"{subject} has only 4 bits. Use gptq or compressed-tensors."
        if self.quant_type in GGUF_TYPES and form != "gguf":
            yield f"{subject} cannot hold {self.quant_type}. Use gguf."
        if form != "gguf":
            return
        is_other = self.group_size not in (None, 32) or not self.is_grouped
        if self.quant_type in GGUF_TYPES:
            for key in filter(self._changes_groups, _GROUP_KEYS):
                yield f"quant_type = {self.quant_type!r} has groups of its own. Remove {key}."
        elif self.bits and (is_other or self.symmetric is False):
            yield f"{subject} has symmetric groups of 32. Remove the keys that ask for others."
        if importlib.util.find_spec("gguf") is None:
            yield f"{subject} needs gguf, which is not installed. Run `pip install gguf`."

    @property
    def _is_grouped_by_default(self) -> bool:
        return self.bits == 4 or self.export_format == "gguf"

    def _changes_groups(self, key: str) -> bool:
        """A run's record also has the `weight_quant_method` that its type implied."""
        if key == "weight_quant_method" and self.is_grouped == self._is_grouped_by_default:
            return False
        return self.was_given(key)

    @property
    def quantizes(self) -> bool:
        return any(getattr(self, name) for name in QUANT_SWITCHES)

    @property
    def is_mixed(self) -> bool:
        return bool(self.target_bits or self.target_size_mb)

    @property
    def bits(self) -> int | None:
        return _BITS[self.quant_type]

    @property
    def float_type(self) -> str | None:
        """The name of the weights' grid, if they become small floats."""
        return self.quant_type.removesuffix("a16") if self.quant_type in FLOAT_TYPES else None

    @property
    def is_grouped(self) -> bool:
        return self.weight_quant_method == "groupwise"

    @property
    def activations(self) -> Literal["static", "dynamic"] | None:
        if self.float_type:
            return FLOAT_TYPES[self.quant_type][1]
        if self.quant_type != "a8w8":
            return None
        return "dynamic" if self.act_quant_method == "dynamic" else "static"

    @property
    def smoothing(self) -> Literal["formula", "piecewise", "awq"] | None:
        """What chooses the scales. As in PaddleNLP, the piecewise search wins over AWQ."""
        if self.smooth and self.smooth_piecewise_search:
            return "piecewise"
        return "awq" if self.do_awq else "formula" if self.smooth else None

    @property
    def smooths_by_default(self) -> bool:
        return self.smooth and not self.was_given("smooth")

    @property
    def needs_calibration_data(self) -> bool:
        """Some steps need only the inputs' sizes, which any text shows."""
        any_text = {"smooth": self.smoothing == "formula", "ptq": self.float_type, "mix": True}
        any_text["clip"] = not self.was_given("auto_clip")
        return any(not any_text.get(step) for step in self.steps)

    @property
    def steps(self) -> dict[str, int]:
        """The number of calibration batches for each step of quantization that needs any."""
        is_awq = self.smoothing == "awq"
        follows_smooth = self.is_set("smooth_step") and not self.is_set("awq_step")
        scaling = self.awq_step if is_awq and not follows_smooth else self.smooth_step
        steps = [
            ("mix", self.is_mixed, self.sensitivity_step),
            ("shift", self.shift, self.shift_step),
            ("smooth", self.smoothing, scaling),
            ("clip", self.auto_clip, self.gptq_step if self.do_gptq else self.autoclip_step),
            ("gptq", self.do_gptq, self.gptq_step),
            ("ptq", self.activations == "static", self.ptq_step),
        ]
        return {name: count for name, is_on, count in steps if is_on}

    def unused(self) -> Iterator[tuple[str, str]]:
        reasons = UnusedReasons()
        smoothing, gptq = self.smoothing, ("act_order", "damping", "correction", "step")
        reasons.unless(self.bits, "float16 rounds nothing", *_GRID)
        reasons.unless(self.activations == "static", "no input range is calibrated", "ptq_step")
        reasons.unless(not self.float_type, "it is for a8w8", "act_quant_method")
        reasons.unless(self.activations, "only weights are rounded", "act_quant_method")
        reasons.unless(
            not self.do_gptq, "under GPTQ, the clip search uses gptq_step", "autoclip_step"
        )
        reasons.unless(self.is_mixed, "no target size is set", "sensitivity_step")
        reasons.unless(self.auto_clip, "auto_clip is off", "autoclip_step")
        reasons.unless(self.do_gptq, "do_gptq is off", *(f"gptq_{name}" for name in gptq))
        reasons.unless(
            self.shift, "shift is off", "shift_all_linears", "shift_sampler", "shift_step"
        )
        reasons.unless(smoothing == "piecewise", "there is no piecewise search", *_PIECEWISE)
        reasons.unless(
            smoothing != "piecewise", "the piecewise search sets the scales instead", "do_awq"
        )
        reasons.unless(smoothing == "awq", "AWQ does not run", "awq_step")
        reasons.unless(smoothing != "awq", "AWQ sets the scales", "smooth_alpha")
        reasons.unless(
            smoothing != "awq" or not self.is_set("awq_step"), "awq_step is set", "smooth_step"
        )
        reasons.unless(
            smoothing, "smooth is off", "smooth_all_linears", "smooth_alpha", "smooth_step"
        )
        reasons.unless(self.smooth, "smooth is off", "smooth_piecewise_search")
        reasons.unless(
            self.quantizes, "nothing is quantized", *(field.name for field in fields(self))
        )
        for name, reason in reasons.items():
            is_off = getattr(self, name) is False and not self.is_non_default(name)
            if (
                self.was_given(name)
                and not is_off
                and (self.quantizes or self.is_non_default(name))
            ):
                yield name, reason
