"""Which tuning methods imply each other, which cannot combine, and why."""

import importlib.util
from collections.abc import Iterator
from typing import Any

from llm.arguments.base import UnusedReasons
from llm.arguments.parallel_dims import parallel_method_faults, unused_parallel_model_keys

BLOCKWISE = ("nf4", "fp4")
WEIGHT_QUANTIZE_ALGOS = (*BLOCKWISE, "weight_only_int8", "weight_only_int4", "hqq", "none")
_BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)

# PEFT's adapters that, like LoRA, change linear layers and can be merged into them.
PEFT_METHODS = ("oft", "boft", "vera", "loha", "lokr", "fourierft", "miss")

# `all` leaves the embeddings and the output head out of LoRA, so they may be named next to it.
_WITH_ALL = {"lora_target": {"all", "embed_tokens", "lm_head"}, "freeze_trainable_modules": {"all"}}
LORA_INITS = ("pissa", "olora", "lora_ga")
_VARIANTS = ("rslora", "use_dora", *LORA_INITS, "adalora")
LORA_GA_FIELDS = ("lora_ga_samples", "lora_ga_max_length", "lora_ga_stable_gamma")
BADAM_FIELDS = ("badam_switch_interval", "badam_switch_mode", "badam_start_block")
_SOME_WEIGHTS = ("lora", "prefix_tuning", "llamapro_num_new_blocks", "freeze_trainable_layers")
_LORA_SHAPE = ("lora_rank", "lora_alpha", "lora_dropout", "lora_target", *_VARIANTS)
_ADALORA = (
    *("adalora_init_r", "adalora_tinit", "adalora_tfinal"),
    *("adalora_interval", "adalora_orth_reg_weight"),
)
_BLOCKS = ("weight_blocksize", "weight_double_quant", "weight_double_quant_block_size")
_CHUNKING = ("recompute_method", "recompute_num_layers")
_RECOMPUTE = ("recompute_granularity", "no_recompute_layers", "recompute_use_reentrant", *_CHUNKING)
_VOCABULARY = ("new_special_tokens", "new_tokens", "resize_vocab")

# A switch, the fields that turn it on, and whether setting it to false with them is an error.
_IMPLIED = (
    ("lora", ("lora_path", "adalora", "longlora", "peft_method"), True),
    ("lora", (*_VARIANTS, "lora_plus_scale"), False),
    ("prefix_tuning", ("prefix_path",), True),
    ("resize_vocab", ("new_special_tokens", "new_tokens"), True),
    ("shift_attn", ("longlora",), False),
)
# A field, those that it cannot be combined with, and the reason.
_CONFLICTS = (
    ("prefix_tuning", ("lora",), "PEFT saves one kind of adapter at a time"),
    ("prefix_tuning", ("shift_attn",), "only the first group of tokens would see the prefix"),
    (
        "prefix_tuning",
        ("additional_target", "freeze_trainable_layers", *_VOCABULARY),
        "a prefix adapter holds the prefix alone",
    ),
    (
        "llamapro_num_new_blocks",
        ("lora", "prefix_tuning", "weight_quantize_algo"),
        "the added layers are trained in full, and saved in a whole float model",
    ),
    ("llamapro_num_new_blocks", ("freeze_trainable_layers",), "each chooses the layers to train"),
    (
        "adalora",
        ("use_dora", *LORA_INITS, "rslora"),
        "AdaLoRA has its own factors, initialization and scale",
    ),
    (
        "peft_method",
        (*_VARIANTS, "longlora", *_VOCABULARY),
        "that is built for LoRA, and additional_target trains any module in full",
    ),
    ("pissa", ("olora", "lora_ga"), "each initializes the adapter"),
    ("olora", ("lora_ga",), "each initializes the adapter"),
    ("lora_ga", ("use_dora",), "its gradient is that of a plain linear layer"),
    ("lisa_activated_layers", ("use_badam", *_SOME_WEIGHTS), "each chooses the weights to train"),
    ("use_badam", _SOME_WEIGHTS, "each chooses the weights to train"),
    ("adalora", ("lora_path",), "a saved adapter's ranks are fixed"),
)


def resolve(args: Any) -> Iterator[str]:
    """Switches on what a ModelArgument's fields imply, and yields the rules that they break."""
    yield from resolve_weight_quantization(args)
    labels = {}
    for name, causes, strict in _IMPLIED:
        if (cause := next(filter(args.is_non_default, causes), None)) and not getattr(args, name):
            if not args.is_set(name):
                setattr(args, name, True)
                labels[name] = f"{name} (which {cause} implies)"
            elif strict:
                yield f"{cause} is given, but {name} is false. Set {name}, or remove {cause}."
    for name, others, reason in _CONFLICTS:
        if getattr(args, name) and (other := next((o for o in others if getattr(args, o)), None)):
            pair = " cannot be combined with ".join(
                labels.get(each, each) for each in (name, other)
            )
            yield f"{pair}: {reason}. Remove one."
    for name in _WITH_ALL:
        names = getattr(args, name)
        if names is not None and (not names or ("all" in names and set(names) - _WITH_ALL[name])):
            yield f"{name} = {names}: give either `all` or the layers' names."
    if args.freeze_trainable_layers == 0:
        yield "freeze_trainable_layers = 0: that would train no layer. Give a count, or remove it."
    if args.use_llama_pro and (args.freeze_trainable_layers or 0) < 1:
        yield (
            "use_llama_pro needs the count of added layers in freeze_trainable_layers. To add "
            "layers now, set llamapro_num_new_blocks instead."
        )
    if args.adalora and (args.adalora_init_r or args.lora_rank + 1) <= args.lora_rank:
        yield f"adalora_init_r = {args.adalora_init_r}: must be above lora_rank, to prune from."
    if min(args.no_recompute_layers or [0]) < 0:
        yield f"no_recompute_layers = {args.no_recompute_layers}: layers count from 0."
    if args.recompute_method == "block" and not args.is_set("recompute_num_layers"):
        yield "recompute_method = 'block' recomputes the first N layers. Set recompute_num_layers."
    if not all(map(str.strip, [*(args.new_tokens or ()), *(args.new_special_tokens or ())])):
        yield "A new token is blank. Remove it."


def resolve_weight_quantization(args: Any) -> Iterator[str]:
    if args.weight_quantize_algo == "none":
        args.weight_quantize_algo = None
    if not (field := _blockwise_field(args)):
        return
    if args.weight_blocksize not in _BLOCK_SIZES:
        sizes = ", ".join(map(str, _BLOCK_SIZES))
        yield f"weight_blocksize = {args.weight_blocksize}: bitsandbytes has only {sizes}."
    if args.weight_double_quant and args.is_non_default("weight_double_quant_block_size"):
        size = args.weight_double_quant_block_size
        yield f"weight_double_quant_block_size = {size}: bitsandbytes has only 256. Remove the key."
    if fault := bitsandbytes_fault(f"{field} = {getattr(args, field)!r}"):
        yield fault


def _blockwise_field(args: Any) -> str | None:
    """The field that asks for bitsandbytes' 4 bits, if one does. `quantize_to` is merge's."""
    names = ("weight_quantize_algo", "quantize_to")
    return next((name for name in names if getattr(args, name, None) in BLOCKWISE), None)


def saves_memory(args: Any, training: Any) -> bool:
    """Whether the run trades time for memory, with gradient checkpointing or QLoRA."""
    return bool(training.recompute or args.weight_quantize_algo)


def bitsandbytes_fault(subject: str) -> str | None:
    if importlib.util.find_spec("bitsandbytes"):
        return None
    return f"{subject} needs bitsandbytes, which is not installed. Run `pip install bitsandbytes`."


def conflicts(args: Any, training: Any) -> Iterator[str]:
    """The rules that a ModelArgument and a TrainingArguments break together."""
    if args.weight_quantize_algo and training.do_train and not args.has_adapter:
        yield "The weights that weight_quantize_algo quantizes cannot be trained. Set lora."
    if training.use_galore and args.has_adapter:
        yield "use_galore trains the weights themselves, so it takes no adapter. Remove one."
    if training.use_galore and args.switches_layers:
        yield "use_galore needs every layer's gradient, so it excludes LISA and BAdam. Remove one."
    if args.lora_init == "lora_ga" and training.stage != "sft":
        yield "lora_ga takes the gradient of cross-entropy, so it needs stage sft. Remove one."
    if args.shift_attn and not training.fast_path:
        yield "shift_attn is part of the fast path's attention. Remove it, or set fast_path."
    yield from parallel_method_faults(args, training.parallel_dims)


def unused(args: Any) -> Iterator[tuple[str, str]]:
    reasons = UnusedReasons()
    reasons.unless(args.peft_method, "peft_method is not set", "peft_kwargs")
    lora_only = ("lora_rank", "lora_alpha", "lora_dropout", "lora_plus_scale", "use_quick_lora")
    reasons.unless(not args.peft_method, "peft_method takes peft_kwargs instead", *lora_only)
    reasons.unless(args.pissa, "pissa is off", "pissa_iter")
    reasons.unless(args.lora_ga, "lora_ga is off", *LORA_GA_FIELDS)
    reasons.unless(args.lisa_activated_layers, "LISA is off", "lisa_step_interval")
    reasons.unless(args.badam_switch_mode != "random", "the order is random", "badam_start_block")
    reasons.unless(args.use_badam, "use_badam is off", *BADAM_FIELDS)
    reasons.unless(args.adalora, "adalora is off", *_ADALORA)
    reasons.unless(args.neftune, "neftune is off", "neftune_noise_alpha")
    stretches = args.rope_scaling or args.shift_attn or args.longlora
    reasons.unless(stretches, "rope_scaling and shift_attn are off", "model_max_length")
    reasons.unless(not args.trains_all, "every weight is trained", "additional_target")
    chooses = args.freeze_trainable_layers or args.llamapro_num_new_blocks
    reasons.unless(
        chooses and not args.lora, "no layers are trained in full", "freeze_trainable_modules"
    )
    reasons.unless(
        not args.prefix_path, "the adapter in prefix_path has its own", "num_prefix_tokens"
    )
    reasons.unless(args.adapter_field, "there is no lora_path or prefix_path", "allow_other_base")
    reasons.unless(args.prefix_tuning, "prefix_tuning is off", "num_prefix_tokens")
    own = (*_LORA_SHAPE, "pissa_iter", "additional_target", "freeze_trainable_layers", *_VOCABULARY)
    reasons.unless(not args.lora_path, "the adapter in lora_path has its own", *own, "peft_kwargs")
    reasons.unless(args.lora, "lora is off", *_LORA_SHAPE, "lora_plus_scale", "use_quick_lora")
    for name, reason in reasons.items():
        if args.is_set(name) and getattr(args, name) is not False:
            yield name, reason
    yield from unused_weight_quantization(args)


def unused_weight_quantization(args: Any) -> Iterator[tuple[str, str]]:
    if not _blockwise_field(args):
        reason = "weight_quantize_algo is not nf4 or fp4"
        yield from ((name, reason) for name in _BLOCKS if args.is_non_default(name))
    elif args.is_non_default(_BLOCKS[-1]):
        yield _BLOCKS[-1], "weight_double_quant is off"


def unused_in_run(args: Any, training: Any, trains: bool) -> Iterator[tuple[str, str]]:
    """The fields of a ModelArgument that have no effect with these TrainingArguments."""
    reasons, is_full = UnusedReasons(), args.recompute_granularity == "full"
    reasons.unless(is_full, "recompute_granularity is not full", *_CHUNKING)
    reasons.unless(training.recompute, "recompute is off", *_RECOMPUTE)
    in_training: tuple[str, ...] = (*_RECOMPUTE, "neftune", "shift_attn", "lora_plus_scale")
    in_training += ("lisa_activated_layers", "use_badam", "lora_ga")
    reasons.unless(trains, "nothing is trained", *in_training)
    yield from reasons.of(args)
    yield from unused_parallel_model_keys(args, training)
