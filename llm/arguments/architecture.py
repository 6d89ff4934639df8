"""A model's shape, in Megatron's words, for pre-training without a model's config."""

from collections.abc import Iterator
from dataclasses import dataclass, fields

from llm.arguments import limits
from llm.arguments.base import Arguments, option

_REQUIRED = ("num_layers", "hidden_size", "num_attention_heads")
_LLAMA = {"swiglu": True, "normalization": "RMSNorm", "position_embedding_type": "rope"}
_GPT2 = {
    "swiglu": False,
    "normalization": "LayerNorm",
    "position_embedding_type": "learned_absolute",
}
_ONLY_LLAMA = (
    "num_query_groups",
    "kv_channels",
    "rotary_base",
    "hidden_dim_multiplier",
    "multiple_of",
)


@dataclass(kw_only=True)
class ArchitectureArgument(Arguments):
    """A Llama-like or GPT-2-like model to start from scratch. Beside a model, they must agree."""

    num_layers: int | None = option(None, "Decoder layers.", at_least=1, at_most=limits.MAX_LAYERS)
    hidden_size: int | None = option(None, "The width.", at_least=1, at_most=limits.MAX_WIDTH)
    num_attention_heads: int | None = option(
        None, "Query heads.", at_least=1, at_most=limits.MAX_WIDTH
    )
    num_query_groups: int | None = option(None, "Key heads. Unset: as many.", at_least=1)
    kv_channels: int | None = option(
        None,
        "A head's size. Unset: the width over the heads.",
        at_least=2,
        at_most=limits.MAX_WIDTH,
    )
    ffn_hidden_size: int | None = option(
        None,
        "The MLP's width. Unset: 4 times the width, or under `swiglu` two thirds of that.",
        at_least=1,
        at_most=limits.MAX_WIDTH,
    )
    hidden_dim_multiplier: float | None = option(
        None, "A factor on those two thirds.", above=0, at_most=100
    )
    multiple_of: int | None = option(
        None,
        "They are rounded up to a multiple of this. Unset: down to one of 64.",
        at_least=1,
        at_most=limits.MAX_WIDTH,
    )
    swiglu: bool = option(True, "A gated MLP, and not GELU.")
    normalization: str = option("RMSNorm", "The norms.", ("RMSNorm", "LayerNorm"))
    norm_epsilon: float = option(1e-5, "Their epsilon.", above=0)
    position_embedding_type: str = option("rope", "The positions.", ("rope", "learned_absolute"))
    rotary_base: float = option(10000.0, "RoPE's base.", above=1)
    max_position_embeddings: int | None = option(
        None, "Unset: `max_seq_length`.", at_least=1, at_most=2**30
    )
    add_bias_linear: bool = option(False, "A bias on every linear layer but the head.")
    add_qkv_bias: bool = option(False, "One on queries, keys and values, as Qwen has.")
    untie_embeddings_and_output_weights: bool = option(False, "Give the head its own weight.")
    vocab_size: int | None = option(
        None, "Before padding. Unset: the tokenizer's.", at_least=1, at_most=2**24
    )
    make_vocab_size_divisible_by: int = option(
        128,
        "It is padded to a multiple of this, times `tensor_parallel_degree`.",
        at_least=1,
        at_most=2**16,
    )
    init_method_std: float = option(
        0.02,
        "The weights' deviation at the start. A block's last layer has it over sqrt(2 x layers).",
        above=0,
        at_most=1,
    )
    norm_init_weight: float = option(1.0, "The norms' gain at the start.")
    attention_dropout: float = option(0.0, "Dropout on attention's weights.", at_least=0, below=1)
    hidden_dropout: float = option(0.0, "On a block's output; GPT-2 alone.", at_least=0, below=1)

    @property
    def given(self) -> list[str]:
        return [field.name for field in fields(self) if self.is_set(field.name)]

    @property
    def is_gpt2(self) -> bool:
        return not self.swiglu

    @property
    def mlp_width(self) -> int:
        width = 4 * (self.hidden_size or 0)
        if self.ffn_hidden_size or self.is_gpt2:
            return self.ffn_hidden_size or width
        width = int(int(2 * width / 3) * (self.hidden_dim_multiplier or 1))
        return width + -width % self.multiple_of if self.multiple_of else max(width // 64, 1) * 64

    def faults(self, length: int) -> Iterator[str]:
        """The rules of a model that is built from these alone."""
        if missing := [name for name in _REQUIRED if not getattr(self, name)]:
            yield f"There is no model. Set model_name_or_path, or {', '.join(missing)}."
            return
        heads, width = self.num_attention_heads or 1, self.hidden_size or 0
        if {name: getattr(self, name) for name in _LLAMA} not in (_LLAMA, _GPT2):
            yield (
                "swiglu, RMSNorm and rotary positions go together, as in Llama; or none of them, "
                "as in GPT-2. For another design, give a config in model_name_or_path."
            )
        elif self.is_gpt2:
            for name in filter(self.is_non_default, _ONLY_LLAMA):
                yield f"{name} is for a model with swiglu, RMSNorm and rotary positions. Remove it."
            if not self.add_bias_linear:
                yield "A GPT-2-like model has biases. Set add_bias_linear."
        elif self.hidden_dropout:
            yield "A Llama-like model has no hidden dropout. Set hidden_dropout to 0."
        if width % heads or (not self.is_gpt2 and (self.kv_channels or width // heads) % 2):
            yield f"hidden_size = {width}: must give each of {heads} heads an even size."
        if heads % (self.num_query_groups or 1):
            yield f"num_query_groups = {self.num_query_groups}: must divide the {heads} heads."
        if (self.max_position_embeddings or length) < length:
            yield f"max_position_embeddings is below the {length} tokens of a sample. Raise it."

    def unused(self) -> Iterator[tuple[str, str]]:
        for name in ("hidden_dim_multiplier", "multiple_of") if self.ffn_hidden_size else ():
            yield from [(name, "ffn_hidden_size is set")] * self.is_non_default(name)
