"""Which model to tune, and by which method."""

from collections.abc import Iterator
from dataclasses import dataclass

from llm.arguments import limits, methods
from llm.arguments.base import option
from llm.arguments.hub import HubArgument


@dataclass(kw_only=True)
class ModelArgument(HubArgument):
    """The model, and the method that tunes it."""

    model_name_or_path: str | None = option(
        None, "A Hugging Face model's name or folder. Required."
    )
    tokenizer_name_or_path: str | None = option(None, "The tokenizer, if not the model's own.")
    trust_remote_code: bool = option(False, "Allow Python code that comes with the model to run.")
    continue_training: bool = option(
        False, "Pre-train from the model's weights, or from scratch. Required if it has any."
    )
    hidden_dropout_prob: float = option(
        0.1, "Hidden dropout of GPT-2 and OPT. Unset: the model's own.", at_least=0, below=1
    )
    attention_probs_dropout_prob: float = option(
        0.1, "Attention dropout of GPT-2 and OPT. Unset: the model's own.", at_least=0, below=1
    )

    lora: bool = option(False, "Train a LoRA adapter, not the whole model. Its variants imply it.")
    lora_rank: int = option(8, "The adapter's rank.", at_least=1, at_most=limits.MAX_WIDTH)
    lora_alpha: float | None = option(
        None,
        "Updates are scaled by alpha / rank. Unset: twice the rank; under `pissa` the rank, and "
        "under `rslora` 4.",
        above=0,
        at_most=limits.MAX_FACTOR,
    )
    lora_dropout: float = option(0.0, "Dropout on the adapter's input.", at_least=0, below=1)
    lora_target: list[str] | None = option(
        None,
        "The layers to adapt, such as `q_proj,v_proj` or `experts`. Unset or `all`: MoE experts, "
        "and every linear layer but the output head and MoE routers.",
    )
    lora_path: str | None = option(
        None, "A PEFT adapter to evaluate or train further, with its own rank and targets."
    )
    allow_other_base: bool = option(
        False, "Put a saved adapter on other weights than those that it was trained on."
    )
    rslora: bool = option(False, "Scale updates by alpha / sqrt(rank).")
    lora_plus_scale: float = option(
        1.0, "LoRA+: B's learning rate, as a multiple.", above=0, at_most=limits.MAX_FACTOR
    )
    use_dora: bool = option(False, "DoRA: learn each weight row's length apart from its direction.")
    pissa: bool = option(False, "PiSSA: start the adapter as each weight's largest components.")
    pissa_iter: int = option(
        0, "Rounds of PiSSA's fast SVD. 0 is the exact one.", at_least=0, at_most=1000
    )
    adalora: bool = option(False, "AdaLoRA: prune the ranks to `lora_rank` on average.")
    adalora_init_r: int | None = option(
        None,
        "Each layer's rank before pruning. Unset: 1.5 times `lora_rank`.",
        at_least=2,
        at_most=limits.MAX_WIDTH,
    )
    adalora_tinit: float = option(
        0.1, "Steps before pruning; below 1, a share.", at_least=0, at_most=limits.MAX_STEPS
    )
    adalora_tfinal: float = option(
        0.3, "Steps after pruning; below 1, a share.", at_least=0, at_most=limits.MAX_STEPS
    )
    adalora_interval: int = option(1, "Steps between prunings.", at_least=1)
    adalora_orth_reg_weight: float = option(
        0.5,
        "The weight of the penalty that keeps AdaLoRA's factors orthogonal.",
        at_least=0,
        at_most=limits.MAX_FACTOR,
    )
    longlora: bool = option(
        False, "LongLoRA: `shift_attn`, linear `rope_scaling`, and trained norms and embeddings."
    )
    shift_attn: bool = option(
        False, "Train with shifted sparse attention, in groups of `model_max_length` / 4 tokens."
    )
    rope_scaling: str | None = option(
        None,
        "Stretch the rotary positions to `model_max_length`.",
        ("linear", "dynamic", "yarn", "llama3"),
    )
    model_max_length: int | None = option(
        None, "The length that the two above are for. Unset: `max_length`.", at_least=8
    )

    prefix_tuning: bool = option(False, "Train keys and values that stand before every example.")
    num_prefix_tokens: int = option(128, "The prefix's length.", at_least=1, at_most=2**16)
    prefix_path: str | None = option(None, "A PEFT prefix adapter to evaluate or train further.")
    neftune: bool = option(False, "NEFTune: add noise to the embeddings while training.")
    neftune_noise_alpha: float = option(
        5.0,
        "The noise is within alpha / sqrt(the example's length x the width).",
        above=0,
        at_most=limits.MAX_FACTOR,
    )
    llamapro_num_new_blocks: int = option(
        0,
        "LLaMA-Pro: add this many layers, which start as the identity and alone are trained.",
        at_least=0,
        at_most=limits.MAX_LAYERS,
    )
    freeze_trainable_layers: int | None = option(
        None, "Train or adapt only the last N layers; if negative, the first."
    )
    freeze_trainable_modules: list[str] | None = option(
        None, "Train only these parts of those layers, such as `mlp`. Unset or `all`: every part."
    )
    use_llama_pro: bool = option(
        False, "Spread those layers evenly, as the blocks of a model that is already expanded are."
    )

    additional_target: list[str] | None = option(
        None, "Modules to train in full beside an adapter or chosen layers, such as `embed_tokens`."
    )
    resize_vocab: bool = option(False, "Give each of the tokenizer's tokens a row in the model.")
    new_special_tokens: list[str] | None = option(
        None, "Special tokens to add, if missing, and to train the rows of. Implies `resize_vocab`."
    )
    new_tokens: list[str] | None = option(None, "The same, for ordinary tokens.")

    weight_quantize_algo: str | None = option(
        None,
        "QLoRA: keep the frozen linear layers packed. Unset: as a saved adapter was trained.",
        methods.WEIGHT_QUANTIZE_ALGOS,
    )
    weight_blocksize: int = option(64, "Weights that share a scale, under `nf4` and `fp4`.")
    weight_double_quant: bool = option(False, "Quantize those scales too, to 8 bits.")
    weight_double_quant_block_size: int = option(256, "Their block. bitsandbytes has only 256.")

    dequantize: bool = option(
        False, "Unpack a quantized model as it loads: faster, but in a float model's memory."
    )

    recompute_granularity: str = option(
        "full",
        "What `recompute` runs again: the layer, its attention with the projections, or without.",
        ("full", "full_attn", "core_attn"),
    )
    no_recompute_layers: list[int] | None = option(None, "Layers that never recompute, from 0.")
    recompute_use_reentrant: bool = option(False, "Use torch's reentrant checkpointing.")
    recompute_method: str = option(
        "uniform",
        "`uniform` keeps one input for every `recompute_num_layers` layers. `block` recomputes "
        "only the first so many, of each pipeline stage or virtual chunk.",
        ("uniform", "block"),
    )
    recompute_num_layers: int = option(1, "See `recompute_method`.", at_least=1)

    use_flash_attention: bool = option(False, "Demand fused attention, or a warning why not.")
    use_quick_lora: bool = option(False, "Demand fused LoRA layers, or a warning why not.")
    use_fused_rms_norm: bool = option(False, "Demand fused RMS norms, or a warning why not.")
    use_fused_rope: bool | None = option(False, "Demand fused rotation, or a warning why not.")
    fuse_attention_qkv: bool = option(False, "One product for queries, keys and values.")
    fuse_attention_ffn: bool = option(False, "One product for the MLP's gate and up layers.")

    virtual_pp_degree: int = option(
        1, "Chunks of layers on each pipeline stage.", at_least=1, at_most=limits.MAX_LAYERS
    )
    pp_recompute_interval: int = option(
        1, "In a pipeline, `recompute` keeps one input for so many layers; 0 is off.", at_least=0
    )
    sequence_parallel: bool = option(False, "Between blocks, tensor ranks split the tokens too.")
    fuse_sequence_parallel_allreduce: bool = option(
        False, "Sum the norms' gradients in one collective a step. It is always so."
    )

    def _resolve(self) -> Iterator[str]:
        yield from super()._resolve()
        yield from methods.resolve(self)

    @property
    def adapter_field(self) -> str | None:
        """The field that names a saved adapter, if one does."""
        return "lora_path" if self.lora_path else "prefix_path" if self.prefix_path else None

    @property
    def has_adapter(self) -> bool:
        return self.lora or self.prefix_tuning

    @property
    def starts_pissa(self) -> bool:
        return self.pissa and self.lora and not self.lora_path

    @property
    def trains_all(self) -> bool:
        some_layers = self.llamapro_num_new_blocks or self.freeze_trainable_layers
        return not (self.has_adapter or some_layers or self.weight_quantize_algo)

    def unused(self) -> Iterator[tuple[str, str]]:
        yield from super().unused()
        yield from methods.unused(self)
        if self.is_set("continue_training") and not self.continue_training:
            yield "continue_training", "fine-tuning always loads weights"
