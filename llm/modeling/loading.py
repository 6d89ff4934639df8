"""Makes the model that the arguments describe: loaded, packed or expanded, and adapted."""

import copy
import json
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import set_seed

from llm.arguments import ModelArgument, TrainingArguments
from llm.arguments.methods import conflicts
from llm.arguments.paths import locate, source_of
from llm.arguments.preprocess import TokenizerArgument
from llm.conversion.cache import is_converted
from llm.data import vocabularies
from llm.data.base_templates import prompting_of
from llm.data.template_defaults import with_defaults
from llm.errors import Faults, InputError
from llm.modeling import hub_kernels, pretrained, unloaded, vocabulary
from llm.modeling.base_changes import BaseChanges, stretched_rope
from llm.modeling.base_weights import BaseWeights
from llm.modeling.devices import choose_device
from llm.modeling.expansion import add_blocks
from llm.modeling.hubs import hub_options
from llm.modeling.lora import add_lora
from llm.modeling.precision import Precision, choose_precision
from llm.modeling.prefix import add_prefix
from llm.modeling.quantized import (
    check_packing,
    check_trainable,
    is_trainable,
    pack_like,
    scheme_of,
    take_scheme,
)
from llm.modeling.saved_adapter import SavedAdapter
from llm.modeling.trainable import chosen_layers, train_only
from quantization.formats.scheme import Scheme


@dataclass(frozen=True)
class Origin:
    """Where a model came from. `load_model` leaves it on the model, for the trainer."""

    args: ModelArgument | None
    dtype: torch.dtype
    changes: BaseChanges = field(default_factory=BaseChanges)
    # Those that a saved adapter was trained under.
    saved_changes: BaseChanges | None = None
    # How its files are quantized, if they are.
    scheme: Scheme | None = None
    # The rounding that its training simulates, if any.
    simulated: dict[str, Any] | None = None
    # Gives its weights, if they are still on `meta`.
    supply: unloaded.Supply | None = None
    warnings: tuple[str, ...] = ()
    # Samples of an adapter's base.
    base: BaseWeights = field(default_factory=BaseWeights)

    def fallbacks(self) -> Iterator[str]:
        yield from self.base.warnings or self.warnings
        if self.saved_changes and self.saved_changes.packing not in (None, self.changes.packing):
            packing = json.dumps(vars(self.saved_changes.packing))
            yield f"The adapter was trained on another base than this run's: {packing}."


def origin_of(model: Any) -> Origin:
    return getattr(model, "sculler_origin", None) or Origin(None, model.dtype)


def load_tokenizer(args: ModelArgument) -> Any:
    """Loads `tokenizer_name_or_path`, else an adapter's, else the model's, and adds new tokens."""
    name = "tokenizer_name_or_path" if args.tokenizer_name_or_path else "model_name_or_path"
    adapter = None if args.tokenizer_name_or_path else args.adapter_field
    if adapter and pretrained.file_of(adapter, args, "tokenizer_config.json"):
        name = adapter
    tokenizer = pretrained.read_tokenizer(name, args)
    if settings := prompting_of(tokenizer):  # version 0.1 saved them beside the template only
        tokenizer.chat_template = with_defaults(tokenizer.chat_template, settings)
    vocabulary.add_tokens(tokenizer, args)
    return tokenizer


def load_model(args: ModelArgument, training: TrainingArguments) -> Any:
    """Loads the model onto its device, in its precision, and ready for its tuning method.

    A model that will be divided stays on `meta`, and the trainer loads each rank's part.
    """
    Faults(conflicts(args, training)).raise_any()
    if training.do_train and not args.has_adapter:
        check_trainable(scheme_of(pretrained.load_config(args)), args)
    device = choose_device(training.device)
    set_seed(training.seed)
    precision, defers = choose_precision(training, device), training.degrees.divides
    return make_model(args, precision, device, training.autotuner_benchmark, defers=defers)


def build_skeleton(args: ModelArgument, precision: Precision) -> Any:
    """The model that `load_model` would give, with shapes and dtypes but no weights."""
    return make_model(args, precision, torch.device("meta"), is_random=True)


@hub_kernels.refusing_downloads()
def make_model(
    args: ModelArgument,
    precision: Precision,
    device: torch.device,
    is_random: bool,
    config: Any = None,
    defers: bool = False,
) -> Any:
    """`config` takes the place of the model's own. With `defers`, only an adapter has values."""
    config, saved = copy.deepcopy(config) or pretrained.load_config(args), None
    if args.adapter_field:
        saved = SavedAdapter(args.adapter_field, args)
    changes = (saved.changes if saved else BaseChanges()).under(args)
    scheme = take_scheme(config)
    check_packing(scheme, changes.packing)
    is_packed = bool(changes.packing or (scheme and not args.dequantize))
    if saved and is_packed:
        saved.check_leaves_base("weight_quantize_algo" if changes.packing else "a packed base")
    config.update(changes.config)
    config.update(rope := stretched_rope(config, args))
    changes = BaseChanges(changes.packing, changes.config | rope)
    source_dtype = config.dtype or torch.float32
    # Weights that will be saved again must not be rounded on their way in.
    is_exact = args.has_adapter or is_packed or source_dtype == precision.frozen
    is_frozen = bool(scheme) and not is_trainable(scheme, args)
    trains_all = args.trains_all and not is_frozen
    dtype = precision.frozen if is_exact and not trains_all else precision.trainable

    supply, base = None, BaseWeights()
    if saved and not is_random:
        base = saved.base_check(pretrained.model_name(args))
    if defers and not (scheme or changes.packing):
        model = pretrained.build_unloaded(args, config, dtype, is_random)
        if is_random:
            supply = unloaded.at_random(args, config, dtype, device)
        else:
            supply = unloaded.from_files(args, config, dtype, base)
    elif is_random:
        model = pretrained.build_random(args, config, dtype, device, changes.packing)
        if scheme and is_packed:
            pack_like(model, scheme)
    elif scheme:
        model = pretrained.load_quantized(args, config, dtype, device, scheme)
        if args.has_adapter:
            base.take_as_quantized(model, model.name_or_path, **hub_options(args))
    elif changes.packing:
        model = pretrained.load_packed(args, config, dtype, device, changes.packing, base)
    else:
        model = pretrained.load_float(args, config, dtype, device)
    if args.has_adapter and not is_random:
        base.see_all(model.named_parameters())

    if args.model_name_or_path and is_converted(model.name_or_path):  # that folder may not last
        model.name_or_path = source_of(args.model_name_or_path)
    if args.adapter_field and (generation := pretrained.read_generation(args.adapter_field, args)):
        model.generation_config = generation  # it has the adapter's stop tokens
    stand_ins = unloaded.standing_in(model) if supply else nullcontext()
    warnings = list(saved.other_base(pretrained.model_name(args), base)) if saved else []
    with stand_ins, torch.device("meta" if device.type == "meta" else "cpu"):
        if saved:
            vocabulary.grow(model, saved.rows(model))
            model = saved.attach(model)
        else:
            tokenizer = load_tokenizer(args) if args.resize_vocab else None
            warnings += vocabulary.left_in_pieces(tokenizer, args)
            model = _prepare(model, args, tokenizer)
    if is_frozen and not args.has_adapter:
        model.requires_grad_(False)
    precision.cast(model)
    saved_changes = saved.changes if saved else None
    model.sculler_origin = Origin(
        args, source_dtype, changes, saved_changes, scheme, None, supply, tuple(warnings), base
    )
    return model


def given_tokenizer(args: ModelArgument, files: TokenizerArgument) -> Any:
    """The tokenizer of a Megatron command, or None if it names none."""
    if files.vocab_file and files.merge_file:
        special = locate(files.special_tokens_file) if files.special_tokens_file else None
        pair = locate(files.vocab_file), locate(files.merge_file)
        tokenizer = vocabularies.from_bpe_files(*pair, special)
    elif name := files.tokenizer_model or args.tokenizer_name_or_path:
        named = copy.copy(args)
        named.tokenizer_name_or_path = name
        tokenizer = pretrained.read_tokenizer("tokenizer_name_or_path", named)
    else:
        return None
    vocabularies.end_documents_with(tokenizer, files.eod_token)
    return tokenizer


def _prepare(model: Any, args: ModelArgument, tokenizer: Any) -> Any:
    """Applies a method to a model that has no adapter yet."""
    rows = _fit_vocabulary(model, args, tokenizer) if args.resize_vocab else []
    if args.has_adapter:
        model = (
            add_lora(model, args, rows) if args.lora else add_prefix(model, args.num_prefix_tokens)
        )
        model.saves_embeddings = False
    elif args.llamapro_num_new_blocks:
        train_only(model, add_blocks(model, args.llamapro_num_new_blocks), args, bool(rows))
    elif layers := chosen_layers(model, args):
        train_only(model, layers, args, bool(rows))
    if args.weight_quantize_algo and not args.has_adapter:
        model.requires_grad_(False)
    return model


def _fit_vocabulary(model: Any, args: ModelArgument, tokenizer: Any) -> list[int]:
    """Gives each token a row. Returns the tokens whose rows are new, or were asked for."""
    known = len(model.get_input_embeddings().weight)
    with suppress(InputError):  # without a tokenizer of its own, all of its rows count as trained
        known = min(known, len(pretrained.read_tokenizer("model_name_or_path", args)))
    vocabulary.start_rows(model, known, len(tokenizer))
    return sorted({*range(known, len(tokenizer)), *vocabulary.asked_ids(tokenizer, args).values()})
