"""The tokenize command's arguments."""

import dataclasses
from collections.abc import Sequence

from llm.arguments.base import Arguments, option, same_as
from llm.arguments.data import DataArgument
from llm.arguments.hub import HubArgument
from llm.arguments.model import ModelArgument
from llm.arguments.parsing.parser import parsing, required
from llm.arguments.paths import missing_folders
from llm.arguments.training import TrainingArguments

# These draw rows anew for each epoch, or read them while training, so no file can hold the result.
_ONLY_IN_TRAINING = ("lazy", "dataset_weights", "train_dataset_mix_ds")
_OF_BATCHES = ("zero_padding", "pad_to_max_length", "eval_with_do_generation")


@dataclasses.dataclass(kw_only=True)
class TokenizeArgument(Arguments):
    """The model whose tokenizer and template are used, and the folder for the tokens."""

    model_name_or_path: str | None = option(
        None, "The model that will be trained. Its weights are not read. Required."
    )
    model_revision: str | None = same_as(ModelArgument, "model_revision")
    tokenizer_name_or_path: str | None = same_as(ModelArgument, "tokenizer_name_or_path")
    trust_remote_code: bool = same_as(ModelArgument, "trust_remote_code")
    hub_token: str | None = same_as(HubArgument, "hub_token")
    output_dir: str | None = option(None, "The folder for the tokenized rows. Required.")
    overwrite_output_dir: bool = option(
        False, "Replace earlier tokens in `output_dir`. They are kept until the new are complete."
    )
    disable_tqdm: bool = same_as(TrainingArguments, "disable_tqdm")

    def to_model_args(self) -> ModelArgument:
        names = ("model_name_or_path", "model_revision", "tokenizer_name_or_path")
        return ModelArgument(
            **{n: getattr(self, n) for n in (*names, "trust_remote_code", "hub_token")}
        )


TOKENIZE_CLASSES = (TokenizeArgument, DataArgument)


def parse_tokenize(argv: Sequence[str]) -> tuple[TokenizeArgument, DataArgument]:
    with parsing(TOKENIZE_CLASSES, argv, command="tokenize") as ((args, data), faults, rejected):
        faults += required(rejected, args, "model_name_or_path", "output_dir")
        faults += missing_folders(args) if args else []
        if data and not (data.dataset or data.eval_dataset or "dataset" in rejected):
            faults += required(rejected, data, "dataset_name_or_path")
        for name in (*_ONLY_IN_TRAINING, *_OF_BATCHES) if data else ():
            if getattr(data, name):
                faults.append(f"{name} acts during training. Give it to `sculler finetune`.")
    return args, data
