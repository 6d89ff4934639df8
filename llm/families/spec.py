"""`ModelSpec`: the description of one model family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from quantization.architectures import Phases

Mixer = Literal["attention", "convolution", "gated_deltanet", "mamba2"]
Fusion = Literal["rms_norm", "rope", "gated_mlp"]


@dataclass(frozen=True)
class ModelSpec:
    """What a family supports. Every capability is off until the family's row turns it on.

    Having a row at all turns on the chunked loss, which calls the decoder and the output head
    separately. So `transform_logits` must repeat whatever else the model does to its logits.
    """

    # The ways in which its layers mix tokens. Naming all of them turns on flat batches and shared
    # prefixes. "attention" must go through transformers' `AttentionInterface`, and may have
    # windows, sinks, shared keys or MLA. The others must call the functions that
    # `modeling/recurrent/layers.py` replaces.
    mixers: tuple[Mixer, ...] = ()
    # The fused kernels that compute the same as its modules:
    #   rms_norm   x / rms(x) * (weight + norm_offset)
    #   rope       `apply_rotary_pos_emb(q, k, cos, sin)`, pairing a head's two halves
    #   gated_mlp  down_proj(act_fn(gate_proj(x)) * up_proj(x))
    fusions: tuple[Fusion, ...] = ()
    # Its RMS norms multiply by this number plus their weight.
    norm_offset: float = 0.0
    # From the head's output [tokens, vocabulary] and the text config to the model's logits.
    transform_logits: Callable[[Any, Any], Any] = lambda logits, config: logits
    # Whether positions index an embedding table, so that a longer example cannot run at all.
    learned_positions: bool = False
    # Whether its activations are known to exceed fp16's range. Other models are probed.
    overflows_fp16: bool = False
    # Whether a decoder layer returns a tuple that starts with the hidden states.
    layers_return_tuples: bool = False
    # For each of our dropout arguments that it reads, the config keys that the argument sets.
    dropouts: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # Tensor parallelism: for each module's name, the dimension of its weight that ranks split.
    tp_plan: Mapping[str, int] = field(default_factory=dict)
    # Pipeline parallelism: whether its decoder is `embed_tokens`, `layers` and `norm`, in turn.
    pipeline: bool = False
    # LLaMA-Pro: whether a copy of a layer, with its output projections at zero, is the identity.
    llama_pro: bool = False
    # AWQ and smoothing: from the config to the inputs of a decoder layer's linear layers.
    quant_mappings: Callable[[Any], Phases] = lambda config: []
    # For "gguf" and "megatron", the name of the architecture that it is written as.
    exports: Mapping[str, str] = field(default_factory=dict)

    @property
    def is_recurrent(self) -> bool:
        return any(mixer != "attention" for mixer in self.mixers)
