"""How to quantize a model."""

from dataclasses import dataclass

from llm.arguments.base import Arguments, pending


@dataclass(kw_only=True)
class QuantArgument(Arguments):
    """Quantization."""

    quant_type: str = pending("a8w8", "quantization")
    do_qat: bool = pending(False, "quantization")
    do_ptq: bool = pending(False, "quantization")
    ptq_step: int = pending(32, "quantization")
    weight_quant_method: str = pending("abs_max_channel_wise", "quantization")
    shift: bool = pending(False, "quantization")
    shift_all_linears: bool = pending(False, "quantization")
    shift_sampler: str = pending("ema", "quantization")
    shift_step: int = pending(32, "quantization")
    smooth: bool = pending(False, "quantization")
    smooth_all_linears: bool = pending(False, "quantization")
    smooth_sampler: str = pending("none", "quantization")
    smooth_step: int = pending(32, "quantization")
    smooth_piecewise_search: bool = pending(False, "quantization")
    smooth_k_piece: int = pending(3, "quantization")
    smooth_search_piece: bool = pending(False, "quantization")
    do_gptq: bool = pending(False, "quantization")
    gptq_step: int = pending(8, "quantization")
    do_awq: bool = pending(False, "quantization")
    auto_clip: bool = pending(False, "quantization")
    awq_step: int = pending(8, "quantization")
    autoclip_step: int = pending(8, "quantization")
    act_quant_method: str = pending("avg", "quantization")
    skip_list_names: list[str] | None = pending(None, "quantization")
