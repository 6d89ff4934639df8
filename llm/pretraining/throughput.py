"""FLOPs per token and a device's peak TFLOP/s, for model FLOPs utilization (MFU)."""

from typing import Any

import torch

from llm.modeling import structure
from llm.modeling.devices import describe_hardware
from quantization.architectures import head_size
from quantization.input_sites import weight_matrix

# NVIDIA's dense 16-bit TFLOP/s, by the first of these whose words a device's name has.
_PEAKS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H800 PCIe": 756,
    **dict.fromkeys(("H100", "H200", "H800"), 989),
    **dict.fromkeys(("A100", "A800"), 312),
    "L40S": 362,
}


def flops_per_token(model: Any, length: int) -> float:
    """The matmul FLOPs of a forward and a backward pass. As usual, recomputing is left out."""
    core = structure.unwrap_peft(model)
    config = core.config.get_text_config()
    layers = [*structure.decoder_linears(core).values(), core.get_output_embeddings()]
    # A frozen weight takes no gradient of its own.
    total = sum((4 + 2 * w.requires_grad) * w.numel() for w in map(weight_matrix, layers))
    for weight in structure.expert_weights(core).values():
        total += (4 + 2 * weight.requires_grad) * weight[0].numel() * config.num_experts_per_tok
    heads = getattr(config, "num_attention_heads", 0)
    width = heads and heads * head_size(config)
    return total + 6 * config.num_hidden_layers * width * length  # a token sees half, on average


def known_peak(device: torch.device, dtype: torch.dtype) -> float | None:
    if device.type != "cuda" or dtype == torch.float32:
        return None
    words = set(describe_hardware(device)["device_name"].replace("-", " ").split())
    return next((peak for name, peak in _PEAKS.items() if set(name.split()) <= words), None)
