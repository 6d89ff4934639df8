"""Compares a dry run's memory estimate with the peak that the run then measures.

Each run takes three steps on generated rows that fill `max_length`. Flags that this script does
not know go to `sculler finetune`.
"""

import argparse
import itertools
import json
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path

WORDS = ("the", "lamp", "order", "late", "broken", "refund", "please", "today", "parcel", "again")


def write_rows(path: Path, length: int) -> None:
    """Half prompt and half reply, with about one token a word."""
    draw = random.Random(0).choices
    rows = [
        {"src": " ".join(draw(WORDS, k=length // 2)), "tgt": " ".join(draw(WORDS, k=length))}
        for _ in range(16)
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lengths", type=int, nargs="+", default=[128, 768])
    options, flags = parser.parse_known_args()
    print("| Method | Length | Estimated GiB | Measured GiB | Error |\n|---|---|---|---|---|")
    for method, length in itertools.product(("full", "LoRA"), options.lengths):
        with tempfile.TemporaryDirectory() as scratch:
            write_rows(Path(scratch, "rows.json"), length)
            keys = {
                "model_name_or_path": options.model,
                "dataset_name_or_path": f"{scratch}/rows.json",
                "data_cache": f"{scratch}/cache",
                "output_dir": f"{scratch}/out",
                "do_train": True,
                "lora": method == "LoRA",
                "max_length": length,
                "src_length": length,
                "long_rows": "truncate",
                "max_steps": 3,
                "per_device_train_batch_size": 2,
                "gradient_accumulation_steps": 2,
                "save_strategy": "no",
            }
            command = [sys.executable, "-m", "llm.run_finetune"]
            command += [*(f"--{key}={value}" for key, value in keys.items()), *flags]
            report = subprocess.run([*command, "--dry_run"], capture_output=True, check=True).stdout
            subprocess.run(command, capture_output=True, check=True)
            results = json.loads(Path(scratch, "out/all_results.json").read_text())
        estimated = float(re.findall(rb"([\d.]+) GiB  in all", report)[0])
        measured = results["peak_memory_gib"]
        error = f"{estimated / measured - 1:+.0%}"
        print(f"| {method} | {length:,} | {estimated:.2f} | {measured:.2f} | {error} |", flush=True)


if __name__ == "__main__":
    main()
