"""Which data to train on, and how it becomes batches."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

from llm.arguments.base import Arguments, option, pending

logger = logging.getLogger(__name__)

_DEPRECATED = {"task_name_or_path": "dataset_name_or_path", "intokens": "zero_padding"}


@dataclass(kw_only=True)
class DataArgument(Arguments):
    """The data, and how it becomes batches."""

    dataset_name_or_path: str | None = option(
        None,
        "A JSON Lines file, or a folder with `train.json` and, optionally, `dev.json` and "
        "`test.json`. Required.",
    )
    chat_template: str | None = option(
        None,
        "A Jinja file, or a tokenizer's folder to borrow the template from. `none` trains on "
        "`src` and `tgt` as they are. Unset: the tokenizer's own, if it has one.",
    )
    max_length: int = option(2048, "The most tokens in an example, and in a pack.", at_least=2)
    src_length: int = option(1024, "The tokens that a prompt keeps when it is cut.", at_least=1)
    zero_padding: bool = option(
        False, "Fill packs of `max_length` tokens with whole examples. Batch sizes count packs."
    )
    pad_to_multiple_of: int | None = option(
        None, "Round each batch's length up to a multiple of this.", at_least=1
    )
    pad_to_max_length: bool = option(False, "Pad each example, or each pack, to `max_length`.")

    task_name_or_path: str | None = option(None, "Deprecated name of `dataset_name_or_path`.")
    intokens: bool | None = option(None, "Deprecated name of `zero_padding`.")

    task_name: str | None = pending(None, "hub data sets")
    lazy: bool = pending(False, "streamed data")
    eval_with_do_generation: bool = pending(False, "evaluation by generation")
    save_generation_output: bool = pending(False, "evaluation by generation")

    def _resolve(self) -> Iterator[str]:
        for old, new in _DEPRECATED.items():
            if getattr(self, old) is not None:
                logger.warning("%s is deprecated and overrides %s. Use %s.", old, new, new)
                setattr(self, new, getattr(self, old))
        return iter(())
