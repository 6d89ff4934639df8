"""Prepares what a pre-training run needs but its weights. All errors are reported at once."""

import logging
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from transformers import set_seed

from llm.arguments.commands.preprocess import NO_TOKENIZER
from llm.arguments.commands.pretrain import PretrainConfig
from llm.arguments.paths import resolve_path
from llm.checkpoint.upload import check_system_prompt
from llm.data.tokenizer_files import set_eod_token
from llm.errors import Faults, InputError
from llm.modeling.devices import choose_device
from llm.modeling.loading import deferred, pretrained, vocabulary
from llm.modeling.loading.builder import load_tokenizer, make_model, megatron_tokenizer
from llm.modeling.precision import Precision, choose_precision
from llm.parallel.plan import ParallelPlan
from llm.pretraining import model_config, sources
from llm.pretraining.corpus import Corpus
from llm.training.checkpointing import resuming
from llm.training.preflight import check_settings
from llm.training.records.output import RunOutput
from llm.weight_formats.detection import layout_of

logger = logging.getLogger(__name__)


@dataclass
class PreparedRun:
    run: PretrainConfig
    tokenizer: Any = None
    config: Any = None
    splits: dict[str, Corpus] = field(default_factory=dict)
    fallbacks: list[str] = field(default_factory=list)

    def build(self, precision: Precision, device: torch.device) -> Any:
        """Builds or loads the model. On the `meta` device it has shapes, but no weights."""
        run, is_new = self.run, not self.run.model.continue_training
        set_seed(run.training.seed)
        is_random = is_new or device.type == "meta" or run.training.autotuner_benchmark
        # These keys are handled here. The fine-tuning code would warn that they do not apply.
        model_args = run.model.without("continue_training", "resize_vocab") if is_new else run.model
        splits_model = run.training.parallel_dims.splits_model
        defers = device.type != "meta" and (splits_model or is_new)
        model = make_model(model_args, precision, device, is_random, self.config, defers)
        if (origin := model.sculler_origin).weight_source and not run.model.model_name_or_path:
            weight_source = model_config.with_megatron_init(origin.weight_source, run.architecture)
            model.sculler_origin = replace(origin, weight_source=weight_source)
        if origin.weight_source and not splits_model:
            deferred.load_all(model, device)
        return model

    def load(self) -> Any:
        device = choose_device(self.run.training.device)
        return self.build(choose_precision(self.run.training, device), device)


def prepare(run: PretrainConfig, output: RunOutput | None = None) -> PreparedRun:
    """A dry run only warns if the device, the data or the tokenizer's files are missing."""
    args, prepared, faults = run.training, PreparedRun(run), Faults()
    no_files, no_data = (
        list(run.tokenizer.missing_files()),
        list(sources.missing_inputs(run.corpus)),
    )
    elsewhere = Faults([*no_files, *no_data])
    with elsewhere.gather():
        choose_device(args.device)
    if args.dry_run:
        for fault in elsewhere:
            logger.warning(f"The run itself would stop here: {fault}")
    else:
        faults += elsewhere
    check_settings(run.model, args, faults)
    resumed, can_start = None, False
    with faults.gather():
        if start := resuming.check_output_dir(output or RunOutput("pretrain", *run), args):
            resumed = start.manifest["identity"].get("model's vocab_size")
        else:
            model_config.check_continue_training(run.model)
        can_start = True
    with faults.gather():
        if not no_files:
            prepared.tokenizer = _tokenizer(prepared)
            check_system_prompt(run.model, prepared.tokenizer)
        prepared.config = model_config.choose_config(
            run, prepared.tokenizer, prepared.fallbacks.append, resumed
        )
        skeleton = prepared.build(Precision(), torch.device("meta"))
        ParallelPlan(skeleton, args).runner(Precision())  # raises if the layout does not suit it
        if can_start and not (no_data or no_files):  # a corpus may take hours to tokenize
            _open_splits(prepared, skeleton.config.get_text_config().vocab_size)
    faults.raise_any()
    source = run.model.continue_training and str(resolve_path(run.model.model_name_or_path or ""))
    if source and resolve_path(source).is_dir() and layout_of(source) == "megatron":
        prepared.fallbacks.append(
            "Of Megatron's checkpoint, only the weights are loaded: the optimizer, the schedule "
            "and the data start anew."
        )
    return prepared


def _tokenizer(prepared: PreparedRun) -> Any:
    """Indexed data needs none, and a model's config may come without one."""
    run = prepared.run
    if (tokenizer := megatron_tokenizer(run.model, run.tokenizer)) is not None:
        vocabulary.add_tokens(tokenizer, run.model)
        return tokenizer
    files = ("tokenizer_config.json", "tokenizer.json")
    if run.model.model_name_or_path:
        pretrained.load_config(run.model)  # its errors explain a bad model best
        if any(pretrained.file_of("model_name_or_path", run.model, file) for file in files):
            set_eod_token(tokenizer := load_tokenizer(run.model), run.tokenizer.eod_token)
            return tokenizer
    if run.corpus.eod_mask_loss or run.tokenizer.eod_token or run.training.eval_tasks:
        raise InputError(
            f"eod_mask_loss, eod_token and eval_tasks need a tokenizer. {NO_TOKENIZER}"
        )
    prepared.fallbacks.append("There is no tokenizer, so the result is saved without one.")
    return None


def _open_splits(prepared: PreparedRun, vocabulary_size: int) -> None:
    run, tokenizer = prepared.run, prepared.tokenizer
    args, corpus = run.training, run.corpus
    if corpus.eod_mask_loss and tokenizer.eos_token_id is None:
        raise InputError("eod_mask_loss: the tokenizer has no end of document. Set eod_token.")
    inputs = sources.open_inputs(corpus, tokenizer, args.disable_tqdm, args.splits)
    # Embedding rows past the tokenizer's size are padding, which no text may use.
    known = vocabulary_size if tokenizer is None else min(len(tokenizer), vocabulary_size)
    for each in inputs:
        if tokenizer is not None and not each.rows:
            prepared.fallbacks += each.check_tokenizer(tokenizer)
        each.check_tokens(known)
    asked = corpus.eval_samples or (corpus.eval_iters or 0) * args.global_batch
    for split in args.splits:
        prepared.splits[split] = Corpus(corpus, inputs, split, args.order_seed, asked)
    unused = dict(model_config.unused_flags(run, prepared.config))
    if not any(each.rows for each in inputs):
        unused |= {
            name: "the data is indexed already"
            for name in corpus.READING
            if corpus.is_non_default(name)
        }
    if asked and args.splits == ["train"]:
        unused["eval_samples" if corpus.eval_samples else "eval_iters"] = "nothing is scored"
    args.add_unused(unused)
