"""A model's architecture in Megatron's terms, for pre-training without a config.json."""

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
    "num_experts",
)


@dataclass(kw_only=True)
class ArchitectureArgument(Arguments):
    """A new Llama-like or GPT-2-like model. If `model_name_or_path` is set, they must match it."""

    num_layers: int | None = option(
        None, "The number of decoder layers.", at_least=1, at_most=limits.MAX_LAYERS
    )
    hidden_size: int | None = option(
        None, "The size of the hidden states.", at_least=1, at_most=limits.MAX_WIDTH
    )
    num_attention_heads: int | None = option(
        None, "The number of attention (query) heads.", at_least=1, at_most=limits.MAX_WIDTH
    )
    num_query_groups: int | None = option(
        None,
        "The number of key and value heads, for grouped-query attention. If unset, equal to "
        "`num_attention_heads`.",
        at_least=1,
    )
    kv_channels: int | None = option(
        None,
        "The size of each attention head. If unset, `hidden_size` / `num_attention_heads`.",
        at_least=2,
        at_most=limits.MAX_WIDTH,
    )
    ffn_hidden_size: int | None = option(
        None,
        "The inner size of the MLP. If unset, 4 x `hidden_size`, or two thirds of that with "
        "`swiglu`.",
        at_least=1,
        at_most=limits.MAX_WIDTH,
    )
    hidden_dim_multiplier: float | None = option(
        None, "With `swiglu`, multiply the default `ffn_hidden_size` by this.", above=0, at_most=100
    )
    multiple_of: int | None = option(
        None,
        "With `swiglu`, round the default `ffn_hidden_size` up to a multiple of this. If unset, it "
        "is rounded down to a multiple of 64.",
        at_least=1,
        at_most=limits.MAX_WIDTH,
    )
    num_experts: int | None = option(
        None,
        "Make each MLP a mixture of this many experts, as in Mixtral.",
        at_least=2,
        at_most=2**12,
    )
    moe_router_topk: int = option(2, "The number of experts that each token uses.", at_least=1)
    swiglu: bool = option(
        True, "Use a gated MLP (SwiGLU), as Llama does. If false, the MLP uses GELU, as in GPT-2."
    )
    normalization: str = option(
        "RMSNorm", "The type of the normalization layers.", ("RMSNorm", "LayerNorm")
    )
    norm_epsilon: float = option(1e-5, "The epsilon of the normalization layers.", above=0)
    position_embedding_type: str = option(
        "rope",
        "The type of position embedding: rotary (RoPE) or learned.",
        ("rope", "learned_absolute"),
    )
    rotary_base: float = option(
        10000.0, "The base (theta) of the rotary position embedding.", above=1
    )
    max_position_embeddings: int | None = option(
        None,
        "The longest sequence that the model accepts. If unset, `max_seq_length`.",
        at_least=1,
        at_most=2**30,
    )
    add_bias_linear: bool = option(
        False, "Add a bias to every linear layer except the output head."
    )
    add_qkv_bias: bool = option(
        False, "Add a bias to the query, key and value projections, as Qwen does."
    )
    untie_embeddings_and_output_weights: bool = option(
        False, "Give the output head its own weight instead of sharing the input embedding's."
    )
    vocab_size: int | None = option(
        None,
        "The vocabulary size before padding. If unset, the tokenizer's size.",
        at_least=1,
        at_most=2**24,
    )
    make_vocab_size_divisible_by: int = option(
        128,
        "Pad the vocabulary to a multiple of this number times `tensor_parallel_degree`.",
        at_least=1,
        at_most=2**16,
    )
    init_method_std: float = option(
        0.02,
        "The standard deviation of the initial weights. For the output projections of attention "
        "and the MLP it is divided by sqrt(2 x `num_layers`).",
        above=0,
        at_most=1,
    )
    norm_init_weight: float = option(1.0, "The initial weight of the normalization layers.")
    attention_dropout: float = option(
        0.0, "The dropout probability of the attention weights.", at_least=0, below=1
    )
    hidden_dropout: float = option(
        0.0,
        "The dropout probability of each block's output. Only for GPT-2-like models.",
        at_least=0,
        below=1,
    )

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
        """Checks a model that is built from these fields alone, for samples of `length` tokens."""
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
        if self.num_experts and (self.add_bias_linear or self.add_qkv_bias):
            yield "A Mixtral-like model has no biases. Turn add_bias_linear and add_qkv_bias off."
        if self.moe_router_topk > (self.num_experts or self.moe_router_topk):
            yield f"moe_router_topk must be at most num_experts, which is {self.num_experts}."
        if width % heads or (not self.is_gpt2 and (self.kv_channels or width // heads) % 2):
            yield f"hidden_size = {width}: must give each of {heads} heads an even size."
        if heads % (self.num_query_groups or 1):
            yield f"num_query_groups = {self.num_query_groups}: must divide the {heads} heads."
        if (self.max_position_embeddings or length) < length:
            yield f"max_position_embeddings is below the {length} tokens of a sample. Raise it."

    def unused(self) -> Iterator[tuple[str, str]]:
        for name in ("hidden_dim_multiplier", "multiple_of"):
            if self.ffn_hidden_size and self.is_non_default(name):
                yield name, "ffn_hidden_size is set"
        if self.is_non_default("moe_router_topk") and not self.num_experts:
            yield "moe_router_topk", "num_experts is not set"
