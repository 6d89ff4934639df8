"""Which data to train on, and how it becomes batches."""

import logging
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from datetime import date
from typing import Any

from llm.arguments.base import Arguments, option
from llm.arguments.parsing.config_files import encoding_fault
from llm.errors import InputError

logger = logging.getLogger(__name__)

LAZY_NEEDS_STEPS = "lazy does not count the rows, so it has no epochs. Set max_steps."

_DEPRECATED = {"task_name_or_path": "dataset_name_or_path", "intokens": "zero_padding"}
_EXTRAS = ("query", "context", "passage", "choices", "history", "system", "tools")
_PARTS = ("prompt", "response", "messages", "text", *_EXTRAS)
_SYNONYMS = {"src": "prompt", "tgt": "response"}


@dataclass(kw_only=True)
class DataArgument(Arguments):
    """The data, and how it becomes batches."""

    dataset_name_or_path: str | None = option(
        None,
        "A file, a glob, a folder, a saved `datasets` folder or a hub's `owner/name`. This or "
        "`dataset` is required.",
    )
    task_name: str | None = option(None, "A hub data set's configuration, or a folder's subfolder.")
    dataset: list[str] | None = option(
        None, "Several data sets: paths, hub names, or entries of `dataset_info.json`."
    )
    eval_dataset: list[str] | None = option(None, "The dev data, named as in `dataset`.")
    dataset_dir: str = option("data", "The folder of LLaMA-Factory's `dataset_info.json`.")
    columns: dict[str, Any] | None = option(
        None, 'Your own names for a row\'s keys, such as `{"prompt": "q", "response": "a"}`.'
    )
    encoding: str | None = option(None, "Of all data files, such as `gbk`. Unset: UTF-8.")
    skip_bad_rows: bool = option(False, "Leave bad rows out and count them, instead of failing.")
    max_samples: int | None = option(None, "Use only each data set's first N rows.", at_least=1)

    val_size: float = option(0.0, "Train rows to hold out as dev; below 1, a share.", at_least=0)
    dataset_weights: list[float] | None = option(
        None, "Each `dataset`'s share of the training rows. Unset: every row once an epoch."
    )
    train_dataset_mix_ds: list[str] | None = option(
        None, "General data to blend into training, named as in `dataset`."
    )
    train_dataset_mix_ratio: float = option(
        0.0, "Rows of general data for each row of your own.", at_least=0, at_most=1000
    )

    chat_template: str | None = option(
        None,
        "A Jinja file, PaddleNLP's `chat_template.json`, or a folder or hub model to borrow from. "
        "`none` joins prompts and replies as they are. Unset: the tokenizer's own, if it has one.",
    )
    base_template: str | None = option(
        None, "The family, such as `qwen` or `llama3`, whose template a tokenizer without one gets."
    )
    default_system: str | None = option(
        None, "The system prompt of conversations that have none. Unset: as the model was tuned."
    )
    enable_thinking: bool | None = option(
        None, "The switch of a template such as Qwen3's. False also leaves replies' reasoning out."
    )
    already_templated: bool | None = option(
        None,
        "Read a control token's spelling in the data, such as `</s>`, as that token. Unset: only "
        "under `chat_template: none`.",
    )
    train_on_prompt: bool = option(False, "Learn every token of a conversation.")
    mask_history: bool = option(False, "Learn only a conversation's last reply.")
    template_date: str | None = option(
        None,
        "Today's date, as `2027-01-31`, for a template that writes it. Unset: the run's first.",
    )
    max_length: int = option(
        2048,
        "The most tokens in a pack, a window of text and an example. Unset, an example may be as "
        "long as the model takes.",
        at_least=2,
    )
    src_length: int = option(
        1024,
        "The least that a prompt keeps under `long_rows: truncate`. Unset: half of an example.",
        at_least=1,
    )
    long_rows: str | None = option(
        None,
        "What to do with a conversation that does not fit. `truncate` keeps its end, and `balance` "
        "its start. Unset: it loses its oldest exchanges, or is left out.",
        ("truncate", "balance", "drop", "fail"),
    )
    zero_padding: bool = option(
        False, "Fill packs of `max_length` tokens with whole examples. Batch sizes count packs."
    )
    pad_to_multiple_of: int | None = option(
        None, "Round each batch's length up to a multiple of this.", at_least=1, at_most=2**16
    )
    pad_to_max_length: bool = option(False, "Pad each example, or each pack, to `max_length`.")

    preprocessing_num_workers: int = option(
        1, "Processes that tokenize, up to one for each core.", at_least=1
    )
    data_cache: str | None = option(None, "The token cache. Unset: `~/.cache/sculler/tokens`.")
    overwrite_cache: bool = option(False, "Tokenize again, even if nothing has changed.")
    lazy: bool = option(False, "Stream the training data, in constant memory. Needs `max_steps`.")

    eval_with_do_generation: bool = option(
        False, "Also generate each scored row's last reply, for ROUGE and BLEU."
    )
    save_generation_output: bool = option(False, "Write those to `generated_output.json`.")

    task_name_or_path: str | None = option(None, "Deprecated name of `dataset_name_or_path`.")
    intokens: bool | None = option(None, "Deprecated name of `zero_padding`.")

    def _resolve(self) -> Iterator[str]:
        for old, new in _DEPRECATED.items():
            if getattr(self, old) is not None:
                logger.warning("%s is deprecated and overrides %s. Use %s.", old, new, new)
                setattr(self, new, getattr(self, old))
        if self.already_templated is None and (self.chat_template or "").lower() == "none":
            self.already_templated = True
        try:
            self.columns = self.columns and read_columns(self.columns)
        except InputError as error:
            yield from error.faults
        if fault := self.encoding and encoding_fault(self.encoding):
            yield fault
        try:
            self.template_date = self.template_date and str(date.fromisoformat(self.template_date))
        except ValueError:
            yield f"template_date = {self.template_date!r}: must be a date such as 2027-01-31."
        if self.train_on_prompt and self.mask_history:
            yield "train_on_prompt learns every token, and mask_history the last reply. Keep one."
        if self.train_on_prompt and self.eval_with_do_generation:
            yield "train_on_prompt leaves no prompt for eval_with_do_generation. Keep one."
        if self.lazy and self.max_samples:
            yield "max_samples cannot go with lazy, which max_steps limits. Remove one."
        yield from self._mixing_faults()

    def _mixing_faults(self) -> Iterator[str]:
        count, weights = len(self.dataset or "1"), self.dataset_weights
        if self.dataset and self.dataset_name_or_path:
            yield "dataset and dataset_name_or_path are both set. Keep one."
        for name in ("dataset", "eval_dataset", "train_dataset_mix_ds"):
            if len(names := getattr(self, name) or ()) > len(set(names)):
                yield f"{name} names a data set twice. To repeat one, use dataset_weights."
        if weights and (len(weights) != count or min(weights) <= 0):
            yield f"dataset_weights = {weights}: give one positive number for each of {count} sets."
        if self.val_size > 1 and self.val_size != int(self.val_size):
            yield f"val_size = {self.val_size}: must be a whole number, or a share below 1."
        if self.val_size and self.eval_dataset:
            yield "val_size and eval_dataset both give the dev data. Keep one."
        if self.train_dataset_mix_ratio and not self.train_dataset_mix_ds:
            yield "train_dataset_mix_ratio needs general data. Name it in train_dataset_mix_ds."
        if self.lazy and 0 < self.val_size < 1:
            yield "lazy does not count the rows, so it takes no share. Give val_size in rows."
        if self.lazy and count > 1 and not weights:
            yield "lazy does not count the rows, so several data sets need dataset_weights."

    def unused(self, splits: Collection[str] = ("train", "dev")) -> Iterator[tuple[str, str]]:
        reasons = {}
        if not (self.dataset or self.eval_dataset or self.train_dataset_mix_ds):
            reasons["dataset_dir"] = "dataset is not set"
        if not self.train_dataset_mix_ratio:
            reasons["train_dataset_mix_ds"] = "train_dataset_mix_ratio is 0"
        if self.long_rows != "truncate":
            reasons["src_length"] = "long_rows is not truncate"
        if self.chat_template:
            reasons["base_template"] = "chat_template is set"
        if "dev" not in splits:
            reasons["eval_dataset"] = "do_eval is off"
        if not self.eval_with_do_generation:
            reasons["save_generation_output"] = "eval_with_do_generation is off"
        elif not {"dev", "test"} & set(splits):
            generating = ("eval_with_do_generation", "save_generation_output")
            reasons |= dict.fromkeys(generating, "do_eval and do_predict are off")
        if "train" not in splits:
            mixing = ("dataset_weights", "train_dataset_mix_ds", "train_dataset_mix_ratio")
            reasons |= dict.fromkeys(mixing + ("lazy",) * (not self.val_size), "nothing is trained")
        elif self.lazy and len(splits) == 1:
            caching = ("preprocessing_num_workers", "data_cache", "overwrite_cache")
            reasons |= dict.fromkeys(caching, "lazy tokenizes as it trains")
        yield from ((name, reason) for name, reason in reasons.items() if self.is_non_default(name))


def read_columns(given: Mapping[str, Any]) -> dict[str, str]:
    """A part that is mapped to null gets an empty name, and is not read."""
    columns = {
        _SYNONYMS.get(part, part): "" if key is None else str(key) for part, key in given.items()
    }
    if unknown := [part for part in columns if part not in _PARTS]:
        raise InputError(
            f"columns: {unknown[0]!r:.40} is no part of a row. Map {', '.join(_PARTS)} to your own "
            'names, as in {"prompt": "q"}.'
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
