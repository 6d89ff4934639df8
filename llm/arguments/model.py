"""Which model to tune, and by which method."""

from collections.abc import Iterator
from dataclasses import dataclass

from llm.arguments.base import Arguments, option, pending

_LORA_SHAPE = ("lora_rank", "lora_alpha", "lora_dropout", "lora_target")
_PARALLEL = (
    "virtual_pp_degree",
    "pp_recompute_interval",
    "sequence_parallel",
    "fuse_sequence_parallel_allreduce",
)


@dataclass(kw_only=True)
class ModelArgument(Arguments):
    """The model, and the method that tunes it."""

    model_name_or_path: str | None = option(
        None, "A Hugging Face model's name or folder. Required."
    )
    tokenizer_name_or_path: str | None = option(None, "The tokenizer, if not the model's own.")
    trust_remote_code: bool = option(False, "Allow Python code that comes with the model to run.")
    continue_training: bool = option(False, "For pre-training. Fine-tuning always loads weights.")
    hidden_dropout_prob: float = option(
        0.1, "Hidden dropout of GPT-2 and OPT. Unset: the model's own.", at_least=0, below=1
    )
    attention_probs_dropout_prob: float = option(
        0.1, "Attention dropout of GPT-2 and OPT. Unset: the model's own.", at_least=0, below=1
    )

    lora: bool = option(False, "Train a LoRA adapter, not the whole model.")
    lora_rank: int = option(8, "The adapter's rank.", at_least=1)
    lora_alpha: float | None = option(
        None, "Updates are scaled by alpha / rank. Unset: twice the rank.", above=0
    )
    lora_dropout: float = option(0.0, "Dropout on the adapter's input.", at_least=0, below=1)
    lora_target: list[str] | None = option(
        None,
        "The layers to adapt, such as `q_proj,v_proj`. Unset or `all`: every linear layer but "
        "the output head and MoE routers.",
    )
    lora_path: str | None = option(
        None, "A PEFT adapter to evaluate or train further, with its own rank and targets."
    )

    use_flash_attention: bool = option(False, "Demand fused attention, or a warning why not.")
    use_quick_lora: bool = option(False, "Demand fused LoRA layers, or a warning why not.")
    use_fused_rms_norm: bool = option(False, "Demand fused RMS norms, or a warning why not.")

    virtual_pp_degree: int = option(1, "No effect in a single process.", at_least=1)
    pp_recompute_interval: int = option(1, "No effect in a single process.", at_least=0)
    sequence_parallel: bool = option(False, "No effect in a single process.")
    fuse_sequence_parallel_allreduce: bool = option(False, "No effect in a single process.")

    use_fused_rope: bool | None = pending(False, "fused rotary embedding")
    fuse_attention_qkv: bool = pending(False, "fused projections")
    fuse_attention_ffn: bool = pending(False, "fused projections")
    recompute_granularity: str = pending("full", "partial recompute")
    no_recompute_layers: list[int] | None = pending(None, "partial recompute")
    recompute_use_reentrant: bool = pending(False, "reentrant recompute")
    weight_quantize_algo: str | None = pending(None, "QLoRA")
    weight_blocksize: int = pending(64, "QLoRA")
    weight_double_quant: bool = pending(False, "QLoRA")
    weight_double_quant_block_size: int = pending(256, "QLoRA")
    rslora: bool = pending(False, "rsLoRA")
    lora_plus_scale: float = pending(1.0, "LoRA+")
    pissa: bool = pending(False, "PiSSA")
    prefix_tuning: bool = pending(False, "prefix tuning")
    prefix_path: str | None = pending(None, "prefix tuning")
    num_prefix_tokens: int = pending(128, "prefix tuning")
    neftune: bool = pending(False, "NEFTune")
    neftune_noise_alpha: float = pending(5.0, "NEFTune")
    from_aistudio: bool = pending(False, "AI Studio support")
    save_to_aistudio: bool = pending(False, "AI Studio support")
    aistudio_repo_id: str | None = pending(None, "AI Studio support")
    aistudio_repo_private: bool = pending(True, "AI Studio support")
    aistudio_repo_license: str = pending("Apache License 2.0", "AI Studio support")
    aistudio_token: str | None = pending(None, "AI Studio support", secret=True)

    def _resolve(self) -> Iterator[str]:
        if self.lora_path and not self.lora:
            if self.is_set("lora"):
                yield "lora_path is given, but lora is false. Set lora, or remove lora_path."
            self.lora = True
        if self.lora_target is not None and (
            not self.lora_target or ("all" in self.lora_target and len(self.lora_target) > 1)
        ):
            yield f"lora_target = {self.lora_target}: give either `all` or the layers' names."

    def parallel_fields(self) -> list[str]:
        """The fields that ask for model parallelism."""
        return [name for name in _PARALLEL if self.differs(name)]

    def unused(self) -> Iterator[tuple[str, str]]:
        if self.lora_path or not self.lora:
            reason = "the adapter in lora_path has its own" if self.lora else "lora is off"
            yield from ((name, reason) for name in _LORA_SHAPE if self.is_set(name))
        if self.use_quick_lora and not self.lora:
            yield "use_quick_lora", "lora is off"
        if self.is_set("continue_training") and not self.continue_training:
            yield "continue_training", "fine-tuning always loads weights"
        yield from ((name, "a single process") for name in self.parallel_fields())
