"""Which model to tune, and by which method."""

from collections.abc import Iterator
from dataclasses import dataclass

from llm.arguments import limits, methods
from llm.arguments.base import option
from llm.arguments.hub import HubArgument
from llm.arguments.parsing import values
from llm.arguments.parsing.values import JsonObject


@dataclass(kw_only=True)
class ModelArgument(HubArgument):
    """The model, and the method that tunes it."""

    model_name_or_path: str | None = option(
        None, "A Hugging Face model, as a hub name or a folder. Required."
    )
    model_revision: str | None = option(
        None,
        "The branch, tag or commit of a hub's model. If unset, the commit that the adapter or "
        "the resumed checkpoint was trained on, or else the newest.",
    )
    tokenizer_name_or_path: str | None = option(
        None, "The tokenizer, as a hub name or a folder. If unset, the model's own."
    )
    trust_remote_code: bool = option(False, "Allow Python code that comes with the model to run.")
    continue_training: bool = option(
        False,
        "For pre-training: if true, start from the model's weights, and if false, from random "
        "ones. Required when the model has weights.",
    )
    hidden_dropout_prob: float = option(
        0.1,
        "The hidden dropout of GPT-2 and OPT models. Unless you set it, the model's own value is "
        "kept.",
        at_least=0,
        below=1,
    )
    attention_probs_dropout_prob: float = option(
        0.1,
        "The attention dropout of GPT-2 and OPT models. Unless you set it, the model's own value "
        "is kept.",
        at_least=0,
        below=1,
    )

    router_aux_loss_coef: float | None = option(
        None,
        "For an MoE model, add its load balancing loss with this weight. 0 turns it off. If unset, "
        "the model's config decides.",
        at_least=0,
        at_most=limits.MAX_FACTOR,
    )

    lora: bool = option(
        False,
        "Train a LoRA adapter instead of the whole model. LoRA's variants, such as `use_dora`, "
        "turn this on.",
    )
    lora_rank: int = option(
        8, "The rank of the LoRA adapter.", at_least=1, at_most=limits.MAX_WIDTH
    )
    lora_alpha: float | None = option(
        None,
        "LoRA's update is scaled by alpha / rank. If unset, twice the rank; with `pissa` the rank, "
        "and with `rslora` 4.",
        above=0,
        at_most=limits.MAX_FACTOR,
    )
    lora_dropout: float = option(
        0.0, "The dropout probability of the LoRA adapter's input.", at_least=0, below=1
    )
    lora_target: list[str] | None = option(
        None,
        "The modules that get LoRA, such as `q_proj,v_proj` or `experts`. If unset or `all`: MoE "
        "experts, and every linear layer except the output head and MoE routers. `all` may "
        "be followed by `embed_tokens` and `lm_head`.",
    )
    lora_path: str | None = option(
        None,
        "A saved LoRA adapter to evaluate or train further. It keeps its own rank and target "
        "modules.",
    )
    allow_other_base: bool = option(
        False, "Allow a saved adapter to be loaded on different weights than it was trained on."
    )
    rslora: bool = option(False, "Rank-stabilized LoRA: scale the update by alpha / sqrt(rank).")
    lora_plus_scale: float = option(
        1.0,
        "LoRA+: multiply the learning rate of LoRA's B matrices by this.",
        above=0,
        at_most=limits.MAX_FACTOR,
    )
    use_dora: bool = option(
        False, "DoRA: learn the magnitude of each weight row separately from its direction."
    )
    pissa: bool = option(
        False, "PiSSA: initialize the adapter from the largest singular vectors of each weight."
    )
    pissa_iter: int = option(
        0,
        "The number of iterations of PiSSA's fast SVD. 0 computes the exact SVD.",
        at_least=0,
        at_most=1000,
    )
    olora: bool = option(
        False, "OLoRA: initialize the adapter from the QR decomposition of each weight."
    )
    lora_ga: bool = option(
        False,
        "LoRA-GA: initialize the adapter from the singular vectors of each weight's gradient.",
    )
    lora_ga_samples: int = option(
        4,
        "The number of training examples that LoRA-GA takes the gradient on.",
        at_least=1,
        at_most=limits.MAX_WIDTH,
    )
    lora_ga_max_length: int = option(
        1024, "LoRA-GA reads at most this many tokens of each of those examples.", at_least=2
    )
    lora_ga_stable_gamma: float = option(
        16.0,
        "LoRA-GA's factors are scaled by output width ** 0.25 / this ** 0.5.",
        at_least=1e-6,
        at_most=limits.MAX_FACTOR,
    )
    adalora: bool = option(
        False, "AdaLoRA: start with a higher rank, and prune until the average rank is `lora_rank`."
    )
    adalora_init_r: int | None = option(
        None,
        "AdaLoRA's rank before pruning. If unset, 1.5 times `lora_rank`.",
        at_least=2,
        at_most=limits.MAX_WIDTH,
    )
    adalora_tinit: float = option(
        0.1,
        "The number of steps before AdaLoRA starts pruning. A value below 1 is a fraction of all "
        "steps.",
        at_least=0,
        at_most=limits.MAX_STEPS,
        check=values.check_count_or_fraction,
    )
    adalora_tfinal: float = option(
        0.3,
        "The number of steps after AdaLoRA stops pruning. A value below 1 is a fraction of all "
        "steps.",
        at_least=0,
        at_most=limits.MAX_STEPS,
        check=values.check_count_or_fraction,
    )
    adalora_interval: int = option(1, "AdaLoRA prunes every N steps.", at_least=1)
    adalora_orth_reg_weight: float = option(
        0.5,
        "The weight of the penalty that keeps AdaLoRA's factors orthogonal.",
        at_least=0,
        at_most=limits.MAX_FACTOR,
    )
    peft_method: str | None = option(
        None,
        "Train another of PEFT's adapters in place of LoRA, on the modules in `lora_target`.",
        methods.PEFT_METHODS,
    )
    peft_kwargs: JsonObject | None = option(
        None, 'The arguments of that method\'s config in PEFT, such as `{"oft_block_size": 32}`.'
    )
    longlora: bool = option(
        False,
        "LongLoRA: LoRA with `shift_attn` and linear `rope_scaling`, which also trains the norms "
        "and embeddings.",
    )
    shift_attn: bool = option(
        False, "Train with shifted sparse attention, in groups of `model_max_length` / 4 tokens."
    )
    rope_scaling: str | None = option(
        None,
        "The method that extends the rotary position embedding to `model_max_length` tokens.",
        ("linear", "dynamic", "yarn", "llama3"),
    )
    model_max_length: int | None = option(
        None,
        "The context length for `rope_scaling` and `shift_attn`. If unset, `max_length`.",
        at_least=8,
    )

    prefix_tuning: bool = option(
        False, "Prefix tuning: train attention keys and values that are put before every example."
    )
    num_prefix_tokens: int = option(
        128, "The length of the prefix in prefix tuning.", at_least=1, at_most=2**16
    )
    prefix_path: str | None = option(
        None, "A saved prefix tuning adapter to evaluate or train further."
    )
    neftune: bool = option(False, "NEFTune: add noise to the embeddings during training.")
    neftune_noise_alpha: float = option(
        5.0,
        "The strength of NEFTune's noise, which is at most alpha / sqrt(example length x hidden "
        "size).",
        above=0,
        at_most=limits.MAX_FACTOR,
    )
    llamapro_num_new_blocks: int = option(
        0,
        "LLaMA-Pro: add this many decoder layers, initialized as the identity, and train only "
        "those.",
        at_least=0,
        at_most=limits.MAX_LAYERS,
    )
    freeze_trainable_layers: int | None = option(
        None,
        "Train, or add LoRA to, only the last N layers. A negative number selects the first "
        "layers.",
    )
    freeze_trainable_modules: list[str] | None = option(
        None,
        "Within the layers that are trained, train only these modules, such as `mlp`. If unset or "
        "`all`, every module.",
    )
    use_llama_pro: bool = option(
        False,
        "Choose the `freeze_trainable_layers` at even intervals, where the new layers of a model "
        "already expanded with LLaMA-Pro are.",
    )
    lisa_activated_layers: int = option(
        0,
        "LISA: each step trains only this many decoder layers, drawn at random, besides the "
        "embeddings, the last norm and the output head.",
        at_least=0,
    )
    lisa_step_interval: int = option(20, "LISA draws new layers every N steps.", at_least=1)
    use_badam: bool = option(
        False, "BAdam: train one decoder layer at a time, and nothing outside the layers."
    )
    badam_switch_interval: int = option(
        50, "BAdam moves to the next layer every N steps.", at_least=1
    )
    badam_switch_mode: str = option(
        "ascending", "The order of BAdam's layers.", ("ascending", "descending", "random", "fixed")
    )
    badam_start_block: int | None = option(
        None,
        "BAdam's first layer, counted from 0. If unset, the first, or the last when descending.",
        at_least=0,
    )

    additional_target: list[str] | None = option(
        None,
        "Modules to train in full in addition to the adapter or the chosen layers, such as "
        "`embed_tokens`.",
    )
    resize_vocab: bool = option(
        False, "Resize the model's embeddings to cover every token of the tokenizer."
    )
    new_special_tokens: list[str] | None = option(
        None,
        "Special tokens to add to the tokenizer, if it lacks them. Their embeddings are trained. "
        "Turns on `resize_vocab`.",
    )
    new_tokens: list[str] | None = option(
        None, "Ordinary tokens to add, in the same way as `new_special_tokens`."
    )

    weight_quantize_algo: str | None = option(
        None,
        "QLoRA: keep the frozen linear layers quantized with this method. If unset, the base model "
        "of a saved adapter is quantized as it was during training.",
        methods.WEIGHT_QUANTIZE_ALGOS,
    )
    weight_blocksize: int = option(
        64, "The number of weights that share one scale in `nf4` and `fp4`."
    )
    weight_double_quant: bool = option(
        False, "Double quantization: also quantize the scales of `nf4` and `fp4`, to 8 bits."
    )
    weight_double_quant_block_size: int = option(
        256, "The block size of double quantization. bitsandbytes supports only 256."
    )

    dequantize: bool = option(
        False,
        "Convert a quantized model to floating point as it loads. It runs faster, but needs the "
        "memory of an unquantized model.",
    )

    recompute_granularity: str = option(
        "full",
        "What gradient checkpointing recomputes: the whole layer (`full`), attention with its "
        "projections (`full_attn`), or attention without them (`core_attn`).",
        ("full", "full_attn", "core_attn"),
    )
    no_recompute_layers: list[int] | None = option(
        None, "Layers to exclude from gradient checkpointing, counted from 0."
    )
    recompute_use_reentrant: bool = option(
        False, "Use torch's reentrant implementation of gradient checkpointing."
    )
    recompute_method: str = option(
        "uniform",
        "`uniform` checkpoints all layers, in groups of `recompute_num_layers`. `block` "
        "checkpoints only the first `recompute_num_layers` layers of each pipeline stage or "
        "virtual stage.",
        ("uniform", "block"),
    )
    recompute_num_layers: int = option(
        1, "The number of layers that `recompute_method` refers to.", at_least=1
    )

    use_flash_attention: bool = option(
        False,
        "Warn if fused attention cannot be used. It is used whenever possible, even without this "
        "key.",
    )
    use_quick_lora: bool = option(
        False,
        "Warn if fused LoRA layers cannot be used. They are used whenever possible, even without "
        "this key.",
    )
    use_fused_rms_norm: bool = option(
        False,
        "Warn if the fused RMS norm cannot be used. It is used whenever possible, even without "
        "this key.",
    )
    use_fused_rope: bool | None = option(
        False,
        "Warn if the fused rotary embedding cannot be used. It is used whenever possible, even "
        "without this key.",
    )
    fuse_attention_qkv: bool = option(
        False, "Compute queries, keys and values in one matrix multiplication."
    )
    fuse_attention_ffn: bool = option(
        False, "Compute the MLP's gate and up projections in one matrix multiplication."
    )

    virtual_pp_degree: int = option(
        1,
        "The number of virtual stages (interleaved chunks of layers) on each pipeline stage.",
        at_least=1,
        at_most=limits.MAX_LAYERS,
    )
    pp_recompute_interval: int = option(
        1,
        "With pipeline parallelism and `recompute`, checkpoint the layers in groups of this size. "
        "0 turns checkpointing off.",
        at_least=0,
    )
    sequence_parallel: bool = option(
        False,
        "With tensor parallelism, also split the tokens over the ranks outside attention and the "
        "MLP.",
    )
    fuse_sequence_parallel_allreduce: bool = option(
        False,
        "Accepted for PaddleNLP configs. The norms' gradients are always summed in one all-reduce "
        "per step.",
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
    def lora_init(self) -> str | None:
        """The field that gives a new adapter's factors a product other than zero, if one does."""
        names = (name for name in methods.LORA_INITS if getattr(self, name))
        return next(names, None) if self.lora and not self.lora_path else None

    @property
    def switches_layers(self) -> bool:
        return bool(self.lisa_activated_layers or self.use_badam)

    @property
    def trains_all(self) -> bool:
        some_layers = self.llamapro_num_new_blocks or self.freeze_trainable_layers or self.use_badam
        return not (self.has_adapter or some_layers or self.weight_quantize_algo)

    def fill_model_max_length(self, length: int) -> None:
        """Methods that extend the context extend it to the data's length, unless told otherwise."""
        if self.rope_scaling or self.shift_attn or self.longlora:
            self.model_max_length = self.model_max_length or length

    def unused(self) -> Iterator[tuple[str, str]]:
        yield from super().unused()
        yield from methods.unused(self)
        if self.is_set("continue_training") and not self.continue_training:
            yield "continue_training", "fine-tuning always loads weights"
