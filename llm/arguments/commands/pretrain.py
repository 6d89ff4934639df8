"""The pretrain command's arguments: its corpus, its schedule, and the rules that span them."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from llm.arguments import limits
from llm.arguments.architecture import ArchitectureArgument
from llm.arguments.base import Arguments, UnusedReasons, option, same_as
from llm.arguments.batch_rampup import MAX_RAMP_STEPS, BatchRampup, read_batch_schedule
from llm.arguments.commands.preprocess import PreprocessArgument, TokenizerArgument
from llm.arguments.data import DataArgument
from llm.arguments.methods import conflicts
from llm.arguments.model import ModelArgument
from llm.arguments.parsing.parser import build, read, required
from llm.arguments.paths import missing_folders, resolve_path
from llm.arguments.training import TEXT_METRICS, TrainingArguments
from llm.errors import Faults

SPLITS = ("train", "dev", "test")
DECAYING_SCHEDULES = ("linear", "cosine")
_SHARE = r"\d{1,20}(\.\d*)?|\.\d+"
_WARMUPS = ("warmup_samples", "lr_warmup_fraction")
_IN_SAMPLES = ("train_samples", "warmup_samples", "decay_samples")
_PATH_KEYS = {"train": "train_data_path", "dev": "valid_data_path", "test": "test_data_path"}


@dataclass(kw_only=True)
class CorpusArgument(Arguments):
    """The corpus, and how it becomes samples."""

    input_dir: list[str] | None = option(
        None,
        "The corpus: prefixes of Megatron indexed files, text files, or folders. Give `WEIGHT "
        "PATH` pairs to blend them. This or `train_data_path` is required.",
        verbatim=True,
    )
    train_data_path: list[str] | None = option(
        None,
        "Like `input_dir`, but all of it is trained on, and `split` does not apply.",
        verbatim=True,
    )
    valid_data_path: list[str] | None = option(
        None, "A corpus of its own to evaluate on, written like `input_dir`.", verbatim=True
    )
    test_data_path: list[str] | None = option(
        None, "A corpus of its own for `do_predict`, written like `input_dir`.", verbatim=True
    )
    split: str = option(
        "949,50,1",
        "The proportions of each source's documents to use for training, evaluation and testing.",
    )
    max_seq_length: int = option(
        1024, "The number of tokens in each training sample.", at_least=1, at_most=limits.MAX_TOKENS
    )
    eval_samples: int | None = option(
        None,
        "The number of samples to evaluate on, or -1 for all. If unset, up to 2^17 tokens during "
        "training and 2^24 at the end.",
        at_least=-1,
    )
    eval_iters: int | None = option(
        None,
        "The number of global batches to evaluate on. An alternative to `eval_samples`.",
        at_least=1,
    )
    reset_attention_mask: bool = option(False, "Let each token attend only to its own document.")
    reset_position_ids: bool = option(False, "Restart the positions at 0 for each document.")
    eod_mask_loss: bool = option(
        False, "Compute no loss on the token that follows an end-of-document token."
    )
    data_cache: str | None = option(
        None,
        "The folder that caches sample indices and tokenized text. If unset, `index-cache` next to "
        "indexed files, and `~/.cache/sculler/corpora` for text.",
    )
    json_keys: list[str] | None = option(
        None, "The key or column that holds the text. If unset, `text`."
    )
    text_documents: str | None = same_as(PreprocessArgument, "text_documents")
    encoding: str | None = same_as(DataArgument, "encoding")
    skip_bad_rows: bool = same_as(DataArgument, "skip_bad_rows")
    already_templated: bool = same_as(PreprocessArgument, "already_templated")

    # The trainer reads these three from any kind of data arguments.
    zero_padding: ClassVar[bool] = False
    eval_with_do_generation: ClassVar[bool] = False
    save_generation_output: ClassVar[bool] = False
    READING: ClassVar[tuple[str, ...]] = (
        "json_keys",
        "text_documents",
        "encoding",
        "skip_bad_rows",
        "already_templated",
    )

    def _resolve(self) -> Iterator[str]:
        parts = re.split(r"\s*[,/]\s*", self.split.strip())
        is_valid = len(parts) <= 3 and all(re.fullmatch(_SHARE, part) for part in parts)
        shares = [float(part) for part in parts] if is_valid else []
        self.shares = dict(zip(SPLITS, [*shares, 0, 0, 0], strict=False))
        if not any(shares):
            yield f"split = {self.split!r}: must be up to three shares, such as 949,50,1."
        if self.train_data_path:
            self.shares = {"train": 1.0, "dev": 0.0, "test": 0.0}
            if self.input_dir or self.is_non_default("split"):
                yield "train_data_path is all trained on, so it takes no input_dir or split."
        self.shares |= {split: 0.0 for split in SPLITS[1:] if self.sources_of(split)}
        sources = [source for split in SPLITS for source in self.sources_of(split)]
        weights = [weight for _, weight in sources if weight is not None]
        if any(weight <= 0 for weight in weights):
            yield "input_dir: each weight must be positive. Remove a source that has none."
        elif not all(limits.MIN_FLOAT <= weight <= limits.MAX_FLOAT for weight in weights):
            yield f"input_dir: a weight must be between {limits.MIN_FLOAT} and {limits.MAX_FLOAT}."
        if self.eval_samples == 0:
            yield "eval_samples = 0: must be positive, or -1 for all. do_eval turns scoring off."
        if self.eval_samples and self.eval_iters:
            yield "eval_samples and eval_iters set the same thing. Keep one."
        if len(self.json_keys or ()) > 1:
            yield "json_keys: a run reads one key. Preprocess several, and blend their files."

    def path_key(self, split: str) -> str:
        """The key that names this split's own corpus."""
        return "input_dir" if split == "train" and not self.train_data_path else _PATH_KEYS[split]

    def sources_of(self, split: str) -> list[tuple[str, float | None]]:
        """Each path that is named for the split, with its weight if weights are given."""
        words = getattr(self, self.path_key(split)) or []
        if len(words) == 1 and not resolve_path(words[0]).exists():
            words = words[0].split() if _is_number(words[0].split(maxsplit=1)[:1]) else words
        if len(words) % 2 == 0 and _is_number(words[::2]):
            return [
                (path, float(weight)) for weight, path in zip(words[::2], words[1::2], strict=True)
            ]
        return [(path, None) for path in words]

    def for_preprocessing(self, quiet: bool) -> PreprocessArgument:
        reading = {name: getattr(self, name) for name in self.READING}
        return PreprocessArgument(**reading, append_eod=True, disable_tqdm=quiet)


@dataclass(kw_only=True)
class ScheduleArgument(Arguments):
    """Pre-training's batch sizes and learning rates, in steps or in samples."""

    train_samples: int | None = option(
        None, "The total number of samples to train on. An alternative to `max_steps`.", at_least=1
    )
    global_batch_size: int | None = option(
        None,
        "The number of samples in each optimizer step. An alternative to "
        "`gradient_accumulation_steps`.",
        at_least=1,
        at_most=limits.MAX_BATCH,
    )
    rampup_batch_size: list[int] | None = option(
        None,
        "`START STEP SAMPLES`: grow the global batch from START in increments of STEP, evenly over "
        "the first SAMPLES samples.",
    )
    step_batch_size_schedule: str | None = option(
        None,
        "The global batch size from each number of tokens on, such as `0:16 2.4B:320`. An "
        "alternative to `rampup_batch_size`.",
        check=read_batch_schedule,
    )
    rampup_save_interval: int | None = option(
        None,
        "Save a checkpoint every N steps while the batch size grows, instead of every "
        "`save_steps`.",
        at_least=1,
    )
    min_learning_rate: float = option(
        1e-5,
        "The learning rate at the end of a linear or cosine schedule. The default is lowered to "
        "`learning_rate` if that is smaller.",
        at_least=0,
    )
    decay_steps: int | None = option(
        None,
        "The step at which the schedule reaches `min_learning_rate`. If unset, the last step.",
        at_least=1,
    )
    decay_samples: int | None = option(
        None, "Like `decay_steps`, but counted in samples.", at_least=1
    )
    warmup_samples: int | None = option(None, "The length of the warm-up, in samples.", at_least=0)
    lr_warmup_fraction: float | None = option(
        None,
        "The length of the warm-up, as a fraction of `decay_steps` or `decay_samples`.",
        at_least=0,
        at_most=1,
    )
    decoupled_lr: float | None = option(
        None, "A separate peak learning rate for the embeddings and the output head.", above=0
    )
    decoupled_min_lr: float | None = option(
        None, "Their learning rate at the end. If unset, `min_learning_rate`.", at_least=0
    )
    exit_duration_in_mins: float | None = option(
        None, "Save a checkpoint and stop after this many minutes, as on SIGTERM.", above=0
    )
    peak_tflops: float | None = option(
        None,
        "The peak TFLOPS of one device, used to report MFU. If unset, the 16-bit peak of a known "
        "GPU.",
        above=0,
    )

    def _resolve(self) -> Iterator[str]:
        # `step_batch_size_schedule` in samples. It is filled in once their length is known.
        self.batch_sizes: list[tuple[int, int]] = []
        if self.rampup_batch_size and self.step_batch_size_schedule:
            yield "rampup_batch_size and step_batch_size_schedule set the same thing. Keep one."
        if (ramp := self.rampup_batch_size) and (len(ramp) != 3 or min(ramp) < 1):
            yield f"rampup_batch_size = {ramp}: must be three positive numbers: START STEP SAMPLES."
        if self.decay_steps and self.decay_samples:
            yield "decay_steps and decay_samples set the same thing. Keep one."

    @property
    def counts_samples(self) -> bool:
        return any(getattr(self, name) is not None for name in _IN_SAMPLES)

    def ramp(self, args: TrainingArguments) -> BatchRampup:
        if self.batch_sizes:
            return BatchRampup.stepwise(self.batch_sizes)
        return BatchRampup(args.global_batch, *self.rampup_batch_size or ())

    def unused(self, args: Any = None) -> Iterator[tuple[str, str]]:
        reasons, saving = UnusedReasons(), "rampup_save_interval"
        reasons.unless(args.save_strategy == "steps", "save_strategy is not steps", saving)
        grows = self.rampup_batch_size or self.step_batch_size_schedule
        reasons.unless(grows, "rampup_batch_size is not set", saving)
        reasons.unless(self.decoupled_lr, "decoupled_lr is not set", "decoupled_min_lr")
        decays = args.lr_scheduler_type in DECAYING_SCHEDULES
        decaying = ("min_learning_rate", "decay_steps", "decay_samples", "decoupled_min_lr")
        reasons.unless(decays, "the schedule is not linear or cosine", *decaying)
        yield from reasons.of(self)


class PretrainConfig(NamedTuple):
    model: ModelArgument
    architecture: ArchitectureArgument
    tokenizer: TokenizerArgument
    corpus: CorpusArgument
    schedule: ScheduleArgument
    training: TrainingArguments


PRETRAIN_CLASSES = tuple(PretrainConfig.__annotations__.values())


def parse_pretrain(argv: Sequence[str]) -> PretrainConfig:
    """Raises one InputError with every fault that needs no torch."""
    faults = Faults()
    given = read(PRETRAIN_CLASSES, argv, faults)
    run = PretrainConfig(*build(PRETRAIN_CLASSES, given, faults))
    if all(run) and not given.rejected:
        faults += map(given.as_typed, [*_faults(run), *_resolve_length(run), *_rate_faults(run)])
    faults.raise_any()
    run.model.fill_model_max_length(run.corpus.max_seq_length)
    run.training.add_unused(given.ignored | dict(run.schedule.unused(run.training)))
    return run


def _faults(run: PretrainConfig) -> Iterator[str]:
    model, corpus, args = run.model, run.corpus, run.training
    yield from required((), corpus, corpus.path_key("train"))
    yield from required((), args, "output_dir")
    if args.metrics:
        yield "metrics needs prompts with replies, which a corpus does not have. Remove the key."
    yield from [*missing_folders(model), *conflicts(model, args)]
    yield from run.tokenizer.faults(model.tokenizer_name_or_path)
    yield from args.micro_batch_faults("max_seq_length", corpus.max_seq_length)
    if not model.model_name_or_path:
        yield from run.architecture.faults(corpus.max_seq_length)
    if model.continue_training and not model.model_name_or_path:
        yield "continue_training needs weights. Set model_name_or_path."
    if not (model.continue_training or (model.trains_all and args.do_train)):
        yield "Without continue_training the weights are random, so all must be trained. Set it."
    if not args.splits:
        yield "There is nothing to do. Set do_train, do_eval or do_predict."
    for split, switch in zip(SPLITS, ("do_train", "do_eval", "do_predict"), strict=True):
        has_own = split != "train" and bool(corpus.sources_of(split))
        if has_own and split not in args.splits:
            args.add_unused({corpus.path_key(split): f"{switch} is off"})
        if split not in args.splits or has_own or corpus.shares[split]:
            continue
        if corpus.train_data_path:
            yield f"{switch} needs data. Set {corpus.path_key(split)}, or turn {switch} off."
        else:
            yield (
                f"split = {corpus.split!r} gives {split} no share. Give it one, or turn {switch} "
                "off."
            )
    if args.stage_spec.rows != "conversations" or args.stage == "distill":
        yield f"stage = {args.stage!r} needs rows, not a corpus. Run `sculler finetune`."
    if args.best_metric in TEXT_METRICS:
        yield f"metric_for_best_model = {args.best_metric!r}: there are no replies. Use loss."
    if model.uploads and (not args.do_train or args.benchmark or args.autotuner_benchmark):
        yield f"{model.uploads[0]}: this run saves no model to upload. Remove the key."


def _resolve_length(run: PretrainConfig) -> Iterator[str]:
    """Turns `global_batch_size` and `train_samples` into accumulation steps and `max_steps`."""
    args, schedule = run.training, run.schedule
    unit = args.per_device_train_batch_size * args.parallel_dims.data
    if text := schedule.step_batch_size_schedule:
        pairs, length = read_batch_schedule(text), run.corpus.max_seq_length
        schedule.batch_sizes = [(tokens // length, size) for tokens, size in pairs]
        if schedule.global_batch_size not in (None, pairs[-1][1]):
            yield "global_batch_size is not the last size of step_batch_size_schedule. Remove it."
        if schedule.ramp(args).steps > MAX_RAMP_STEPS:
            yield f"step_batch_size_schedule takes over {MAX_RAMP_STEPS:,} steps. Shorten it."
        schedule.global_batch_size = pairs[-1][1]
    if size := schedule.global_batch_size:
        if size % unit or (
            args.is_set("gradient_accumulation_steps")
            and args.gradient_accumulation_steps * unit != size
        ):
            yield (
                f"global_batch_size = {size}: must be per_device_train_batch_size x data ranks "
                f"({unit}) x gradient_accumulation_steps. Change it, or remove the last."
            )
            return
        args.gradient_accumulation_steps = size // unit
    if ramp := schedule.rampup_batch_size:
        full = unit * args.gradient_accumulation_steps
        if ramp[0] > full or (full - ramp[0]) % ramp[1]:
            yield f"rampup_batch_size = {ramp}: its steps never land on {full}. Change one."
            return
        if schedule.ramp(args).steps > MAX_RAMP_STEPS:
            yield f"rampup_batch_size = {ramp}: it takes over {MAX_RAMP_STEPS:,} steps. Shorten it."
            return
    if schedule.train_samples and args.max_steps > 0 and not args.autotuner_benchmark:
        yield "train_samples and max_steps both give the run's length. Keep one."
    elif schedule.train_samples and not args.autotuner_benchmark:
        if not (steps := schedule.ramp(args).steps_within(schedule.train_samples)):
            yield f"train_samples = {schedule.train_samples}: that is less than one step. Raise it."
        args.max_steps = steps or -1
    elif args.do_train and args.max_steps < 0:
        yield "Pre-training has no epochs. Set max_steps or train_samples."


def _rate_faults(run: PretrainConfig) -> Iterator[str]:
    args, schedule = run.training, run.schedule
    if schedule.min_learning_rate > args.learning_rate:
        if schedule.is_set("min_learning_rate"):
            yield "min_learning_rate is above learning_rate. Lower it."
        schedule.min_learning_rate = args.learning_rate
    if schedule.decoupled_lr and (args.use_galore or not args.learning_rate):
        yield "decoupled_lr needs a learning_rate above 0, and no use_galore. Remove it."
    if (schedule.decoupled_min_lr or 0) > (schedule.decoupled_lr or math.inf):
        yield "decoupled_min_lr is above decoupled_lr. Lower it."
    own = [key for key in _WARMUPS if getattr(schedule, key) is not None]
    every = [*own, *(key for key in ("warmup_steps", "warmup_ratio") if getattr(args, key))]
    if own and len(every) > 1:
        yield f"{' and '.join(every)} set the same thing. Keep one."
    if args.lr_scheduler_type not in (*DECAYING_SCHEDULES, "constant_with_warmup"):
        for key in (key for key in own if getattr(schedule, key)):
            yield f"{key} needs a linear, cosine or constant_with_warmup schedule. Choose one."
    if args.lr_scheduler_kwargs and args.lr_scheduler_type in DECAYING_SCHEDULES:
        yield "Remove lr_scheduler_kwargs: min_learning_rate and decay_steps shape this schedule."


def _is_number(words: Sequence[str]) -> bool:
    return bool(words) and all(
        re.fullmatch(r"-?(\d+(\.\d*)?|\.\d+)(e-?\d+)?", word) for word in words
    )
