"""Times data preparation in Sculler and TRL: from a file of rows to tokens with their labels.

The rows are made from any JSON Lines file of `messages`. Each run has its own process and empty
caches. It needs TRL, which the `dev` extra brings. Linux only. Run nothing else meanwhile.
"""

import argparse
import itertools
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

MAX_LENGTH = 2048
# Each tool's setting, and the shape of its rows. TRL masks prompts only in prompt/completion rows.
RUNS = {
    "sculler": "messages",
    "sculler, 2 workers": "messages",
    "trl": "completion",
    "trl, 2 workers": "completion",
    "trl, loss on every token": "messages",
    "trl, loss on every token, 2 workers": "messages",
}


def write_rows(source: Path, path: Path, count: int, shape: str) -> None:
    """The source's rows over and over, numbered so that no two are alike."""
    chats = [json.loads(line)["messages"] for line in source.read_bytes().splitlines() if line]
    with path.open("w", encoding="utf-8") as file:
        for number, (*before, ask, reply) in zip(range(count), itertools.cycle(chats)):
            prompt = [*before, ask | {"content": f"{number}. {ask['content']}"}]
            whole = {"messages": [*prompt, reply]}
            row = whole if shape == "messages" else {"prompt": prompt, "completion": [reply]}
            file.write(json.dumps(row, ensure_ascii=False) + "\n")


def sculler(tokenizer: Any, path: str, workers: int) -> Callable[[], int]:
    from llm.arguments import DataArgument
    from llm.data import load_splits

    args = DataArgument(
        dataset_name_or_path=path,
        max_length=MAX_LENGTH,
        preprocessing_num_workers=workers,
        data_cache="cache",
    )
    return lambda: len(load_splits(args, tokenizer)["train"])


def trl(tokenizer: Any, path: str, workers: int) -> Callable[[], int]:
    from datasets import load_dataset
    from transformers import LlamaConfig, LlamaForCausalLM
    from trl import SFTConfig, SFTTrainer

    # Its trainer prepares the data as it is built, so it gets a model too small to cost anything.
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), num_attention_heads=1, **sizes))
    processes = workers if workers > 1 else None
    args = SFTConfig(
        "out", max_length=MAX_LENGTH, dataset_num_proc=processes, use_cpu=True, bf16=False
    )

    def prepare() -> int:
        rows = load_dataset("json", data_files=path, split="train", cache_dir="cache")
        trainer = SFTTrainer(model, args, train_dataset=rows, processing_class=tokenizer)
        return len(trainer.train_dataset)

    return prepare


def run_here(name: str, model: str, path: str) -> None:
    from transformers import AutoTokenizer

    tool = sculler if name.startswith("sculler") else trl
    prepare = tool(AutoTokenizer.from_pretrained(model), path, 2 if "workers" in name else 1)
    start = time.perf_counter()
    rows = prepare()
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    print(f"| {name} | {rows:,} | {seconds:.1f} | {peak:,.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a JSON Lines file of `messages`")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, nargs="+", default=[30_000, 300_000])
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS), metavar="RUN")
    parser.add_argument("--here", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        run_here(options.here, options.model, str(options.data))
        return
    model = Path(options.model).resolve() if Path(options.model).is_dir() else options.model
    print("| Run | Rows | Seconds | Peak MB, main process |\n|---|---|---|---|", flush=True)
    for count, name in itertools.product(options.rows, options.only):
        with tempfile.TemporaryDirectory() as scratch:
            write_rows(options.data, Path(scratch, "rows.jsonl"), count, RUNS[name])
            command = [sys.executable, str(Path(__file__).resolve()), "rows.jsonl"]
            command += [f"--model={model}", f"--here={name}"]
            quiet = os.environ | {"HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
            subprocess.run(command, cwd=scratch, env=quiet, check=True)


if __name__ == "__main__":
    main()
