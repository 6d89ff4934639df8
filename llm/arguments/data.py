"""Which data to train on, and how it becomes batches."""

import logging
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from datetime import date
from typing import Any

from llm.arguments.base import Arguments, UnusedReasons, option
from llm.arguments.parsing import values
from llm.arguments.parsing.values import JsonObject
from llm.errors import InputError

logger = logging.getLogger(__name__)

LAZY_NEEDS_STEPS = "lazy does not count the rows, so it has no epochs. Set max_steps."

_DEPRECATED = {"task_name_or_path": "dataset_name_or_path", "intokens": "zero_padding"}
_EXTRAS = (
    *("query", "context", "passage", "choices", "history", "system", "tools"),
    *("reasoning", "label"),
)
_PARTS = ("prompt", "response", "messages", "text", "chosen", "rejected", "margin", *_EXTRAS)
_SYNONYMS = {"src": "prompt", "tgt": "response"}


@dataclass(kw_only=True)
class DataArgument(Arguments):
    """The data, and how it becomes batches."""

    dataset_name_or_path: str | None = option(
        None,
        "The data: a file, a glob, a folder, a folder saved by `datasets`, or a hub dataset as "
        "`owner/name`. Either this or `dataset` is required.",
    )
    task_name: str | None = option(
        None,
        "The configuration of a hub dataset, the subfolder of a data folder, or the sheet of a "
        "workbook.",
    )
    dataset: list[str] | None = option(
        None,
        "One or more datasets to train on: paths, hub names, or names from `dataset_info.json`. "
        "`NAME#500` draws 500 rows of one.",
    )
    eval_dataset: list[str] | None = option(
        None, "One or more datasets to evaluate on, named as in `dataset`."
    )
    dataset_dir: str = option(
        "data", "The folder that holds a `dataset_info.json` in LLaMA-Factory's format."
    )
    columns: JsonObject | None = option(
        None,
        'Maps the parts of a row to your own column names, such as `{"prompt": "q", "response": '
        '"a"}`. A format string, such as `"{subject}: {body}"`, joins several columns.',
    )
    encoding: str | None = option(
        None,
        "The text encoding of all data files, such as `gbk`. If unset, UTF-8.",
        check=values.check_text_encoding,
    )
    skip_bad_rows: bool = option(
        False, "Skip and count the rows that cannot be read, instead of stopping with an error."
    )
    max_samples: int | None = option(None, "Use only the first N rows of each dataset.", at_least=1)

    val_size: float = option(
        0.0,
        "Hold out this many training rows for evaluation. A value below 1 is a fraction of the "
        "rows.",
        at_least=0,
        check=values.check_count_or_fraction,
    )
    dataset_weights: list[float] | None = option(
        None,
        "The proportion of training rows to draw from each entry of `dataset`. If unset, every row "
        "is used once per epoch.",
    )
    train_dataset_mix_ds: list[str] | None = option(
        None, "General-purpose datasets to mix into the training data, named as in `dataset`."
    )
    train_dataset_mix_ratio: float = option(
        0.0,
        "How many rows of `train_dataset_mix_ds` to add for each row of your own data.",
        at_least=0,
        at_most=1000,
    )

    chat_template: str | None = option(
        None,
        "The chat template: a Jinja file, PaddleNLP's `chat_template.json`, or a model (folder or "
        "hub name) to take it from. `none` joins prompts and replies without a template. If unset, "
        "the tokenizer's own template, if it has one.",
    )
    base_template: str | None = option(
        None,
        "A built-in chat template, such as `qwen` or `llama3`, to use if the tokenizer has none.",
    )
    default_system: str | None = option(
        None,
        "The system prompt for conversations that have none. If unset, the one that the model was "
        "fine-tuned with.",
    )
    enable_thinking: bool | None = option(
        None,
        "Turn reasoning on or off in a chat template that supports it, such as Qwen3's. If false, "
        "reasoning is also removed from the replies.",
    )
    ignore_empty_think: bool = option(
        False,
        "Train on rows without reasoning as if `enable_thinking` were false, so that their empty "
        "`<think>` block is not learned. Rows with reasoning keep it.",
    )
    already_templated: bool | None = option(
        None,
        "Tokenize text that spells a special token, such as `</s>`, as that token. If unset, true "
        "only with `chat_template: none`.",
    )
    train_on_prompt: bool = option(
        False, "Compute the loss on every token of a conversation, not only on the replies."
    )
    mask_history: bool = option(
        False, "Compute the loss only on the last reply of each conversation."
    )
    plain_text_prompts: bool = option(
        False,
        "With `dpo`, `kto`, `rm` and `grpo`, a prompt that is a string is text to continue, as in "
        "TRL. Only messages then get the chat template.",
    )
    template_date: str | None = option(
        None,
        "The date for a chat template that inserts today's date, such as `2027-01-31`. If unset, "
        "the day on which the run first started.",
    )
    max_length: int = option(
        2048,
        "The maximum number of tokens in an example, a pack, or a window of plain text. If unset, "
        "an example may be as long as the model allows.",
        at_least=2,
    )
    src_length: int = option(
        1024,
        "With `long_rows: truncate`, the prompt is never cut to fewer tokens than this. If unset, "
        "half of the maximum length.",
        at_least=1,
    )
    long_rows: str | None = option(
        None,
        "What to do with a conversation that is too long. `truncate` keeps its end, and `balance` "
        "keeps its start. If unset, its oldest turns are removed, and it is skipped if that is not "
        "enough.",
        ("truncate", "balance", "drop", "fail"),
    )
    zero_padding: bool = option(
        False,
        "Packing: join whole examples into sequences of up to `max_length` tokens. Batch sizes "
        "then count packs.",
    )
    group_continued_rows: bool = option(
        True,
        "Train on a row in the same step as the row that continues it by one reply, as in an "
        "agent's log, so that their common history is computed once.",
    )
    pad_to_multiple_of: int | None = option(
        None, "Pad each batch to a multiple of this many tokens.", at_least=1, at_most=2**16
    )
    pad_to_max_length: bool = option(
        False, "Pad each example, or each pack, to `max_length` tokens."
    )

    preprocessing_num_workers: int = option(
        1,
        "The number of processes that tokenize the data. At most one per CPU core is started.",
        at_least=1,
    )
    data_cache: str | None = option(
        None, "The folder that caches tokenized data. If unset, `~/.cache/sculler/tokens`."
    )
    overwrite_cache: bool = option(
        False, "Tokenize the data again, even if the cache is up to date."
    )
    lazy: bool = option(
        False,
        "Stream the training data instead of tokenizing it in advance, so that memory use stays "
        "constant. Needs `max_steps`.",
    )

    eval_with_do_generation: bool = option(
        False,
        "During evaluation, also generate the last reply of each row and score it with ROUGE and "
        "BLEU.",
    )
    save_generation_output: bool = option(
        False, "Write the replies that evaluation generates to `generated_output.json`."
    )

    task_name_or_path: str | None = option(None, "Deprecated. Use `dataset_name_or_path`.")
    intokens: bool | None = option(None, "Deprecated. Use `zero_padding`.")

    def _resolve(self) -> Iterator[str]:
        for old, new in _DEPRECATED.items():
            if getattr(self, old) is not None:
                logger.warning("%s is deprecated and overrides %s. Use %s.", old, new, new)
                setattr(self, new, getattr(self, old))
        if self.already_templated is None and (self.chat_template or "").lower() == "none":
            self.already_templated = True
        try:
            self.template_date = self.template_date and str(date.fromisoformat(self.template_date))
        except ValueError:
            yield f"template_date = {self.template_date!r}: must be a date such as 2027-01-31."
        if self.train_on_prompt and self.mask_history:
            yield "train_on_prompt learns every token, and mask_history the last reply. Keep one."
        if self.train_on_prompt and self.eval_with_do_generation:
            yield "train_on_prompt leaves no prompt for eval_with_do_generation. Keep one."
        if self.lazy and self.max_samples:
            yield "max_samples cannot be combined with lazy. Remove it, and limit max_steps."
        yield from self._mixing_faults()
        self.columns = self.columns and read_columns(self.columns)

    def _mixing_faults(self) -> Iterator[str]:
        count, weights = len(self.dataset) if self.dataset else 1, self.dataset_weights
        if self.dataset and self.dataset_name_or_path:
            yield "dataset and dataset_name_or_path are both set. Keep one."
        for name in ("dataset", "eval_dataset", "train_dataset_mix_ds"):
            if len(names := getattr(self, name) or ()) > len(set(names)):
                yield f"{name} names a dataset twice. To repeat one, use dataset_weights."
        if weights and (len(weights) != count or min(weights) <= 0):
            yield f"dataset_weights = {weights}: give one positive number for each of {count} sets."
        if self.val_size and self.eval_dataset:
            yield "val_size and eval_dataset both give the dev data. Keep one."
        if self.train_dataset_mix_ratio and not self.train_dataset_mix_ds:
            yield "train_dataset_mix_ratio needs general data. Name it in train_dataset_mix_ds."
        if self.lazy and 0 < self.val_size < 1:
            yield "lazy does not count the rows. Give val_size as a number of rows."
        if self.lazy and count > 1 and not weights:
            yield "lazy does not count the rows, so several datasets need dataset_weights."

    def unused(self, splits: Collection[str] = ("train", "dev")) -> Iterator[tuple[str, str]]:
        reasons = UnusedReasons()
        named = self.dataset or self.eval_dataset or self.train_dataset_mix_ds
        reasons.unless(named, "dataset is not set", "dataset_dir")
        ratio = self.train_dataset_mix_ratio
        reasons.unless(ratio, "train_dataset_mix_ratio is 0", "train_dataset_mix_ds")
        reasons.unless(self.long_rows == "truncate", "long_rows is not truncate", "src_length")
        reasons.unless(not self.chat_template, "chat_template is set", "base_template")
        reasons.unless({"dev", "test"} & set(splits), "do_eval is off", "eval_dataset")
        generating = ("eval_with_do_generation", "save_generation_output")
        reasons.unless({"dev", "test"} & set(splits), "do_eval and do_predict are off", *generating)
        reasons.unless(self.eval_with_do_generation, f"{generating[0]} is off", generating[1])
        mixing = ("dataset_weights", "train_dataset_mix_ds", "train_dataset_mix_ratio")
        reasons.unless("train" in splits, "nothing is trained", *mixing)
        reasons.unless(not self.zero_padding, "zero_padding is on", "group_continued_rows")
        reasons.unless("train" in splits or self.val_size, "nothing is trained", "lazy")
        if self.lazy and list(splits) == ["train"]:
            caching = ("preprocessing_num_workers", "data_cache", "overwrite_cache")
            reasons |= dict.fromkeys(caching, "lazy tokenizes as it trains")
        yield from reasons.of(self)


def read_columns(given: Mapping[str, Any]) -> dict[str, str]:
    """Checks the `columns` argument. A part that is mapped to null gets "", and is not read."""
    columns = {
        _SYNONYMS.get(part, part): "" if key is None else str(key) for part, key in given.items()
    }
    if unknown := [part for part in columns if part not in _PARTS]:
        raise InputError(
            f"columns: {unknown[0]!r:.40} is not a part of a row. Map {', '.join(_PARTS)} to your "
            'own names, as in {"prompt": "q"}.'
        )
    named = {part: key for part, key in columns.items() if key}
    if needed := sorted(columns.keys() - {*named, *_EXTRAS}):
        raise InputError(f"columns: {needed[0]} cannot be left out. Give its name.")
    kinds = ({"messages"}, {"text"}, {"prompt", "response", "query", "history"})
    if sum(bool(kind & named.keys()) for kind in kinds) > 1 or ("text" in named and len(named) > 1):
        raise InputError("columns: map either messages, or text, or a prompt and a response.")
    if len(set(named.values())) < len(named):
        raise InputError("columns: two parts have the same name. For plain text, map text alone.")
    return columns
