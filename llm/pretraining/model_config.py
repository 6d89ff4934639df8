"""The model to pre-train: its config, from a model's own or from flags, and its first weights."""

import math
from collections.abc import Callable, Collection, Iterator
from typing import Any

from torch import Tensor
from transformers import AutoConfig

from llm.arguments import ModelArgument
from llm.arguments.architecture import ArchitectureArgument
from llm.arguments.commands.preprocess import NO_TOKENIZER
from llm.arguments.commands.pretrain import PretrainConfig
from llm.arguments.paths import resolve_path
from llm.errors import Faults, InputError
from llm.families import ModelSpec
from llm.families.table import ATTENTION_DROPOUT_KEYS, spec_of
from llm.modeling.loading import pretrained
from llm.modeling.loading.deferred import WeightSource
from llm.modeling.loading.quantized import check_trainable, pop_scheme, scheme_of
from llm.modeling.structure import max_positions

# Our fields, and the config's keys that must agree with them.
_KEYS = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "num_attention_heads": "num_attention_heads",
    "num_query_groups": "num_key_value_heads",
    "ffn_hidden_size": "intermediate_size",
    "norm_epsilon": "rms_norm_eps",
    "num_experts": "num_local_experts",
    "moe_router_topk": "num_experts_per_tok",
}
_LARGEST_DEGREE = 128
_WEIGHT_FILES = (
    "*.safetensors",
    "pytorch_model*.bin",
    "latest_checkpointed_iteration.txt",
    "mp_rank_*",
)
_OUTPUT_PROJECTIONS = ("o_proj.weight", "down_proj.weight", "experts.down_proj")


def check_continue_training(args: ModelArgument) -> None:
    """A model that has weights needs an explicit choice, since a wrong guess wastes the run."""
    if not args.model_name_or_path or args.is_set("continue_training"):
        return
    folder = resolve_path(args.model_name_or_path)
    if not folder.is_dir() or any(any(folder.glob(pattern)) for pattern in _WEIGHT_FILES):
        raise InputError(
            f"model_name_or_path = {args.model_name_or_path!r} is a trained model. Pass "
            "--continue_training to go on from its weights, or --continue_training false to start "
            "from random ones in its shape."
        )


def choose_config(
    run: PretrainConfig, tokenizer: Any, note: Callable[[str], None], resumed: int | None
) -> Any:
    """`resumed` is the size of the vocabulary in the checkpoint that the run goes on from."""
    if not run.model.model_name_or_path:
        return _from_flags(run, tokenizer, resumed)
    config, length = pretrained.load_config(run.model), run.corpus.max_seq_length
    text = config.get_text_config()
    Faults(_disagreements(run.architecture, text)).raise_any()
    if run.architecture.is_set("attention_dropout") and (key := _dropout_key(text)):
        setattr(text, key, run.architecture.attention_dropout)
    is_short = (max_positions(config) or length) < length and not run.model.rope_scaling
    if run.model.continue_training:
        if run.training.do_train and not run.model.has_adapter:
            check_trainable(scheme_of(config), run.model)
        message = f"The model has {max_positions(config)} positions, and a sample {length} tokens."
        if is_short and (spec_of(config) or ModelSpec()).learned_positions:
            raise InputError(f"{message} Lower max_seq_length.")
        if is_short:
            note(f"{message} It gets that many, unscaled; rope_scaling would stretch them.")
    else:
        pop_scheme(config)
        if tokenizer is not None and text.vocab_size < len(tokenizer):
            text.vocab_size = _padded(len(tokenizer), run, resumed)
            note(f"The vocabulary is raised to {text.vocab_size:,}, to hold the tokenizer's.")
    if is_short:
        text.max_position_embeddings = length
    return config


def unused_flags(run: PretrainConfig, config: Any) -> Iterator[tuple[str, str]]:
    """The architecture flags that have no effect, because the model has its own config."""
    yield from run.architecture.unused()
    checked = {name for name, key in _KEYS.items() if hasattr(config.get_text_config(), key)}
    checked.add("untie_embeddings_and_output_weights")
    if _dropout_key(config.get_text_config()):
        checked.add("attention_dropout")
    for name in run.architecture.given:
        if run.model.model_name_or_path and name not in checked:
            yield name, "the model's own config stands"


def _dropout_key(config: Any) -> str | None:
    return next((key for key in ATTENTION_DROPOUT_KEYS if hasattr(config, key)), None)


def with_megatron_init(weight_source: WeightSource, args: ArchitectureArgument) -> WeightSource:
    """Megatron's initialization: output projections are scaled by 1 / sqrt(2 x layers)."""

    def adjusted(layers: Collection[int]) -> Iterator[tuple[str, Tensor]]:
        for name, weight in weight_source(layers):
            if name.endswith(_OUTPUT_PROJECTIONS):
                weight /= math.sqrt(2 * (args.num_layers or 1))
            elif weight.ndim == 1 and name.endswith(".weight"):
                weight.fill_(args.norm_init_weight)
            yield name, weight

    return adjusted


def _from_flags(run: PretrainConfig, tokenizer: Any, resumed: int | None) -> Any:
    args = run.architecture
    if tokenizer is None and not args.vocab_size:
        raise InputError(
            f"The vocabulary's size is unknown. Set vocab_size; or else: {NO_TOKENIZER}"
        )
    size = max(args.vocab_size or 0, 0 if tokenizer is None else len(tokenizer))
    shared = {
        "vocab_size": _padded(size, run, resumed),
        "num_hidden_layers": args.num_layers,
        "hidden_size": args.hidden_size,
        "num_attention_heads": args.num_attention_heads,
        "max_position_embeddings": args.max_position_embeddings or run.corpus.max_seq_length,
        "tie_word_embeddings": not args.untie_embeddings_and_output_weights,
        "initializer_range": args.init_method_std,
        **{key: getattr(tokenizer, key, None) for key in ("bos_token_id", "eos_token_id")},
    }
    if args.is_gpt2:
        dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop"), args.hidden_dropout)
        return AutoConfig.for_model(
            "gpt2",
            **shared | dropouts,
            attn_pdrop=args.attention_dropout,
            n_inner=args.mlp_width,
            layer_norm_epsilon=args.norm_epsilon,
        )
    is_qwen = args.add_qkv_bias and not args.add_bias_linear
    family = "mixtral" if args.num_experts else "qwen2" if is_qwen else "llama"
    if family == "llama":
        shared |= dict.fromkeys(("attention_bias", "mlp_bias"), args.add_bias_linear)
    elif family == "mixtral":
        weight = run.model.router_aux_loss_coef or 0.0
        shared |= {
            "router_aux_loss_coef": weight,
            "output_router_logits": weight > 0,
            "num_local_experts": args.num_experts,
            "num_experts_per_tok": args.moe_router_topk,
        }
    return AutoConfig.for_model(
        family,
        **shared,
        **({"head_dim": args.kv_channels} if args.kv_channels else {}),
        intermediate_size=args.mlp_width,
        num_key_value_heads=args.num_query_groups or args.num_attention_heads,
        rms_norm_eps=args.norm_epsilon,
        rope_parameters={"rope_type": "default", "rope_theta": args.rotary_base},
        attention_dropout=args.attention_dropout,
    )


def _padded(size: int, run: PretrainConfig, resumed: int | None) -> int:
    """Pads the vocabulary for the configured tensor degree, even in a single process.

    A run that resumes under another degree keeps the size that it had.
    """
    unit = run.architecture.make_vocab_size_divisible_by
    sizes = [size + -size % (unit * degree) for degree in range(1, _LARGEST_DEGREE + 1)]
    if resumed and resumed in sizes:
        return resumed
    return size + -size % (unit * max(run.training.tensor_parallel_degree, 1))


def _disagreements(args: ArchitectureArgument, config: Any) -> Iterator[str]:
    theirs = {name: getattr(config, key) for name, key in _KEYS.items() if hasattr(config, key)}
    theirs["untie_embeddings_and_output_weights"] = not getattr(
        config, "tie_word_embeddings", False
    )
    for name in args.given:
        if name in theirs and theirs[name] != (ours := getattr(args, name)):
            yield f"{name} = {ours}, but the model has {theirs[name]}. Remove it, or the model."
