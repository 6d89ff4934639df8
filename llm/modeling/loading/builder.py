"""Builds the model that the arguments describe: loads it, and applies the tuning method."""

import copy
import gc
import json
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import set_seed
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from llm.arguments import ModelArgument, TrainingArguments
from llm.arguments.commands.preprocess import TokenizerArgument
from llm.arguments.methods import conflicts
from llm.arguments.paths import absolute_or_hub_name, resolve_path
from llm.arguments.stages import STAGES
from llm.data import tokenizer_files
from llm.data.chat.base_templates import saved_prompt_settings
from llm.data.chat.template_defaults import with_defaults
from llm.errors import Faults, InputError
from llm.families import spec_of
from llm.hub.snapshots import prefer_commits
from llm.modeling import reward_model
from llm.modeling.devices import choose_device
from llm.modeling.hub import hub_kernels
from llm.modeling.hub.download import fetch, huggingface_snapshot
from llm.modeling.loading import deferred, pretrained, vocabulary
from llm.modeling.loading.base_changes import BaseChanges, scaled_rope_config
from llm.modeling.loading.base_weights import BaseWeights
from llm.modeling.loading.quantized import (
    check_trainable,
    is_dequantized,
    is_trainable,
    pop_scheme,
    quantize_like,
    scheme_of,
    without_second_quantization,
)
from llm.modeling.loading.saved_adapter import SavedAdapter
from llm.modeling.loading.source_extras import SourceExtras
from llm.modeling.multimodal import is_wrapper, tower_tensors
from llm.modeling.precision import INSTEAD_OF_OVERFLOW, Precision, choose_precision
from llm.modeling.probes import check_causal, connect_gradients, overflows
from llm.modeling.structure import decoder_layers, unwrap_peft
from llm.modeling.tuners.freezing import chosen_layers, train_only
from llm.modeling.tuners.layer_schedule import check_schedule
from llm.modeling.tuners.llama_pro import add_blocks
from llm.modeling.tuners.lora import add_lora
from llm.modeling.tuners.prefix_tuning import add_prefix
from llm.modeling.tuners.qlora import BaseQuantization
from llm.stored import read_json_object
from llm.weight_formats.conversion_cache import is_converted
from quantization.formats.scheme import Scheme


@dataclass(frozen=True)
class ModelOrigin:
    """Where a model came from. `load_model` leaves it on the model, for the trainer."""

    args: ModelArgument | None
    dtype: torch.dtype
    changes: BaseChanges = field(default_factory=BaseChanges)
    # The changes that a saved adapter was trained with.
    saved_changes: BaseChanges | None = None
    # How its files are quantized, if they are.
    scheme: Scheme | None = None
    # The quantization that quantization-aware training simulates, if any.
    simulated: dict[str, Any] | None = None
    # Yields its weights, if they are still on `meta`.
    weight_source: deferred.WeightSource | None = None
    warnings: tuple[str, ...] = ()
    # Samples of an adapter's base.
    base: BaseWeights = field(default_factory=BaseWeights)
    # What its checkpoint holds besides the model, to be saved with it.
    extras: SourceExtras = field(default_factory=SourceExtras)
    # The precision that replaces the arguments', if the model would overflow in theirs.
    wider_precision: Precision | None = None

    def fallbacks(self) -> Iterator[str]:
        yield from self.base.warnings or self.warnings
        if self.saved_changes and not self._has_quantization(self.saved_changes.packing):
            packing = json.dumps(vars(self.saved_changes.packing))
            yield f"The adapter was trained on another base than this run's: {packing}."

    def _has_quantization(self, packing: BaseQuantization | None) -> bool:
        in_files = self.scheme and packing and self.scheme.format == packing.weight_quantize_algo
        return bool(in_files) or packing in (None, self.changes.packing)


def origin_of(model: Any) -> ModelOrigin:
    return getattr(model, "sculler_origin", None) or ModelOrigin(None, model.dtype)


def load_tokenizer(args: ModelArgument) -> Any:
    """Loads `tokenizer_name_or_path`, else an adapter's, else the model's, and adds new tokens."""
    name = "tokenizer_name_or_path" if args.tokenizer_name_or_path else "model_name_or_path"
    adapter = None if args.tokenizer_name_or_path else args.adapter_field
    if adapter and pretrained.file_of(adapter, args, "tokenizer_config.json"):
        name = adapter
    tokenizer = pretrained.read_tokenizer(name, args)
    # Version 0.1 saved these settings beside the template, and not in it.
    if settings := saved_prompt_settings(tokenizer):
        tokenizer.chat_template = with_defaults(tokenizer.chat_template, settings)
    vocabulary.add_tokens(tokenizer, args)
    return tokenizer


def load_model(args: ModelArgument, training: TrainingArguments) -> Any:
    """Loads the model onto its device, in its precision, and ready for its tuning method.

    Under sharding, tensor or pipeline parallelism, the weights stay on the `meta` device, and the
    trainer loads each rank's part.
    """
    Faults(conflicts(args, training)).raise_any()
    prefer_resumed_commits(training)
    if training.do_train and not args.has_adapter:
        check_trainable(scheme_of(pretrained.load_config(args)), args)
    device = choose_device(training.device)
    set_seed(training.seed)
    precision, defers = choose_precision(training, device), training.parallel_dims.splits_model
    config = _config_to_resume(args, training)
    is_random, scores = training.autotuner_benchmark, training.stage_spec.trains_reward_model
    return make_model(args, precision, device, is_random, config, defers, scores=scores)


def prefer_resumed_commits(training: TrainingArguments) -> None:
    """A run that resumes reads its models and data sets at the commits that it began with."""
    manifests = _manifests_to_resume(training) if training.do_train else []
    newest = max(manifests, key=lambda each: each.get("step", 0), default={})
    prefer_commits(newest.get("revisions", {}))


def _manifests_to_resume(training: TrainingArguments) -> list[dict[str, Any]]:
    named = training.resume_from_checkpoint
    if named and resolve_path(named).is_dir():
        folders = [resolve_path(named)]
    else:
        earlier = resolve_path(training.output_dir or "").glob("checkpoint-*")
        folders = [] if training.overwrite_output_dir and not named else list(earlier)
    return [read_json_object(each / "checkpoint.json") for each in folders]


def _config_to_resume(args: ModelArgument, training: TrainingArguments) -> Any:
    """Version 0.1 trained some wrappers as their text-only class. Such a run resumes as that."""
    config = pretrained.load_config(args)
    if not is_wrapper(config):
        return config
    identities = (each.get("identity", {}) for each in _manifests_to_resume(training))
    if config.text_config.model_type in (each.get("model's model_type") for each in identities):
        config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)]
    return config


def build_skeleton(args: ModelArgument, precision: Precision, stage: str = "sft") -> Any:
    """The model that `load_model` would give, with shapes and dtypes but no weights."""
    scores = STAGES[stage].trains_reward_model
    return make_model(args, precision, torch.device("meta"), is_random=True, scores=scores)


@hub_kernels.refusing_downloads()
def make_model(
    args: ModelArgument,
    precision: Precision,
    device: torch.device,
    is_random: bool,
    config: Any = None,
    defers: bool = False,
    for_inference: bool = False,
    scores: bool = False,
) -> Any:
    """`is_random` initializes the weights instead of loading them. `config` replaces the model's.

    With `defers`, the base model's weights stay on the `meta` device, to be loaded later. With
    `scores`, it is a reward model: a language model gets a new head.
    """
    rest = (device, is_random, config, defers, for_inference, scores)
    config = copy.deepcopy(config) or pretrained.load_config(args)
    precision = precision.for_model(config)
    saved = SavedAdapter(args.adapter_field, args) if args.adapter_field else None
    changes = (saved.changes if saved else BaseChanges()).overridden_by(args)
    has_score = reward_model.is_reward_config(config)
    if scores and not has_score:
        settings = reward_model.reward_settings(config, load_tokenizer(args))
        changes = BaseChanges(changes.packing, settings | changes.config)
    elif not scores and (has_score or (saved and saved.is_reward_model)):
        subject = saved.subject if saved and not has_score else pretrained.model_name(args)
        raise reward_model.not_a_language_model(subject)
    # PEFT copies a head that it trains, so that head's values must be there.
    defers = defers and not (has_score and args.has_adapter)
    scheme = pop_scheme(config)
    changes = without_second_quantization(changes, scheme)
    is_quantized = bool(changes.packing or (scheme and not is_dequantized(scheme, args)))
    if saved and is_quantized:
        saved.check_is_additive("weight_quantize_algo" if changes.packing else "a quantized base")
    config.update(changes.config)
    config.update(rope := scaled_rope_config(config, args))
    changes = BaseChanges(changes.packing, changes.config | rope)
    source_dtype = config.dtype or torch.float32
    # Weights that will be saved again must not be rounded on their way in.
    is_exact = args.has_adapter or is_quantized or source_dtype == precision.frozen
    is_frozen = bool(scheme) and not is_trainable(scheme, args)
    trains_all = args.trains_all and not is_frozen
    dtype = precision.frozen if is_exact and not trains_all else precision.trainable

    weight_source, base = None, BaseWeights()
    if saved and not is_random:
        base = saved.base_check(pretrained.model_name(args))
    if defers and not (scheme or changes.packing):
        model = pretrained.build_deferred(args, copy.deepcopy(config), dtype, is_random)
        if is_random:
            weight_source = deferred.at_random(args, config, dtype, device)
        else:
            weight_source = deferred.from_files(args, config, dtype, base)
    elif is_random:
        model = pretrained.build_random(args, config, dtype, device, changes.packing)
        if scheme and is_quantized:
            quantize_like(model, scheme)
    elif scheme:
        model = pretrained.load_quantized(args, config, dtype, device, scheme)
        if args.has_adapter:
            base.compare_as_quantized(model, fetch(pretrained.model_name(args), args))
    elif changes.packing:
        model = pretrained.load_and_quantize(args, config, dtype, device, changes.packing, base)
    else:
        model = pretrained.load_float(args, config, dtype, device)
    needs_probes = not (is_random or weight_source or for_inference or spec_of(config))
    if needs_probes and not has_score:
        check_causal(model)
    if precision.replaces_bf16 and not (is_random or weight_source) and overflows(model, precision):
        del model
        gc.collect()
        return make_model(args, INSTEAD_OF_OVERFLOW, *rest)
    if args.has_adapter and not is_random:
        base.observe_all(model.named_parameters())
    if scores and not has_score:  # only now, since a new head is no part of the base
        model = reward_model.with_score_head(
            model, torch.device("cpu") if weight_source else device
        )
    if scores and saved and not saved.is_reward_model:
        saved.add_score_head(model)

    snapshot = huggingface_snapshot(args.model_name_or_path, args)
    if snapshot or is_converted(model.name_or_path):  # a folder in a cache may not last
        model.name_or_path = absolute_or_hub_name(pretrained.model_name(args))
        model.config.name_or_path = model.name_or_path
    if args.adapter_field and (
        generation := pretrained.read_generation_config(args.adapter_field, args)
    ):
        model.generation_config = generation  # it has the adapter's stop tokens
    stand_ins = deferred.placeholder_weights(model) if weight_source else nullcontext()
    warnings = list(saved.other_base_warnings(pretrained.model_name(args), base)) if saved else []
    with stand_ins, torch.device("meta" if device.type == "meta" else "cpu"):
        if saved:
            saved.adopt_names(model)
            vocabulary.grow_embeddings(model, saved.rows(model))
            model = saved.attach(model)
        else:
            tokenizer = load_tokenizer(args) if args.resize_vocab else None
            warnings += vocabulary.split_token_warnings(tokenizer, args)
            model = _prepare(model, args, tokenizer)
    if args.has_adapter:  # PEFT's own loader reads the base at this commit too
        model.active_peft_config.revision = snapshot.commit if snapshot else None
    if is_frozen and not args.has_adapter:
        model.requires_grad_(False)
    extras = SourceExtras()
    if not (args.has_adapter or is_quantized or is_random or for_inference or scores):
        reader = pretrained.open_weights(args, scheme)
        extras = SourceExtras.find(args, reader, model)
        if weight_source and is_wrapper(model.config):
            reader.restore_names_on_saving(model)
    if needs_probes and args.lora and not scores:
        connect_gradients(unwrap_peft(model))
    precision.cast(model)
    model.sculler_origin = ModelOrigin(
        args,
        source_dtype,
        changes,
        saved_changes=saved.changes if saved else None,
        scheme=scheme,
        weight_source=weight_source,
        warnings=tuple(warnings),
        base=base,
        extras=extras,
        wider_precision=precision if precision is INSTEAD_OF_OVERFLOW else None,
    )
    return model


def megatron_tokenizer(args: ModelArgument, files: TokenizerArgument) -> Any:
    """The tokenizer of a Megatron command, or None if it names none."""
    if files.vocab_file and files.merge_file:
        special = resolve_path(files.special_tokens_file) if files.special_tokens_file else None
        pair = resolve_path(files.vocab_file), resolve_path(files.merge_file)
        tokenizer = tokenizer_files.from_bpe_files(*pair, special)
    elif name := files.tokenizer_model or args.tokenizer_name_or_path:
        named = copy.copy(args)
        named.tokenizer_name_or_path = name
        tokenizer = pretrained.read_tokenizer("tokenizer_name_or_path", named)
    else:
        return None
    tokenizer_files.set_eod_token(tokenizer, files.eod_token)
    return tokenizer


def _prepare(model: Any, args: ModelArgument, tokenizer: Any) -> Any:
    """Applies the tuning method to a model that has no adapter yet."""
    rows = _fit_vocabulary(model, args, tokenizer) if args.resize_vocab else []
    if args.has_adapter:
        model = (
            add_lora(model, args, rows) if args.lora else add_prefix(model, args.num_prefix_tokens)
        )
        model.saves_embeddings = False
    elif args.llamapro_num_new_blocks:
        train_only(model, add_blocks(model, args.llamapro_num_new_blocks), args, bool(rows))
    elif args.use_badam:
        train_only(model, range(len(decoder_layers(model, "use_badam"))), args, bool(rows))
    elif layers := chosen_layers(model, args):
        train_only(model, layers, args, bool(rows))
    else:
        for tensor in tower_tensors(model).values():  # weight decay would still shrink them
            tensor.requires_grad_(False)
    if args.switches_layers:
        check_schedule(model, args)
    if reward_model.is_reward_model(model) and not args.has_adapter:
        model.score.requires_grad_(True)
    if args.weight_quantize_algo and not args.has_adapter:
        model.requires_grad_(False)
    return model


def _fit_vocabulary(model: Any, args: ModelArgument, tokenizer: Any) -> list[int]:
    """Gives each token a row. Returns the tokens whose rows are new, or were asked for."""
    known = len(model.get_input_embeddings().weight)
    with suppress(InputError):  # without a tokenizer of its own, all of its rows count as trained
        known = min(known, len(pretrained.read_tokenizer("model_name_or_path", args)))
    vocabulary.init_new_rows(model, known, len(tokenizer))
    return sorted({*range(known, len(tokenizer)), *vocabulary.asked_ids(tokenizer, args).values()})
