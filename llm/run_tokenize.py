"""Saves fine-tuning data as tokens: `python run_tokenize.py --model_name_or_path MODEL ...`."""

import json
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

if not __package__:  # run as a script, it uses the code beside it, installed or not
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from llm.arguments import DataArgument
from llm.arguments.commands.tokenize import TokenizeArgument, parse_tokenize
from llm.console import command_main, set_progress_bars
from llm.outputs import Output

logger = logging.getLogger("llm.run_tokenize")  # not `__name__`, which a script loses

# ms-swift's names for the splits' folders. Our own reader knows them too.
_FOLDERS = {"train": "train", "dev": "val", "test": "test"}


def start(words: Sequence[str]) -> None:
    args, data = parse_tokenize(words)
    with (output := Output("tokenize", args, data)).claimed():
        tokenize(args, data, output)


def tokenize(args: TokenizeArgument, data: DataArgument, output: Output) -> None:
    # These take seconds to import, so they wait until the arguments are known to be good.
    from llm.data import load_splits
    from llm.modeling import load_tokenizer
    from llm.modeling.loading.pretrained import load_config
    from llm.modeling.structure import max_positions

    set_progress_bars(hidden=args.disable_tqdm)
    model = args.to_model_args()
    splits = load_splits(data, load_tokenizer(model), positions=max_positions(load_config(model)))
    with output.writing(finished=True) as staged:
        for split, examples in splits.items():
            (staged / _FOLDERS[split]).mkdir()
            with (staged / _FOLDERS[split] / "tokens.jsonl").open("w", encoding="utf-8") as file:
                for index in range(len(examples)):
                    print(json.dumps(examples[index], separators=(",", ":")), file=file)
    counts = ", ".join(f"{len(each):,} in {_FOLDERS[split]}" for split, each in splits.items())
    logger.info(f"The tokenized examples are in {output.path}: {counts}.")


main = command_main("tokenize", start)

if __name__ == "__main__":
    sys.exit(main())
