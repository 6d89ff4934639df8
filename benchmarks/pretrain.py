"""Trains a small model from scratch, in Sculler and in a stock Trainer, on the same samples."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from peers import ALLOCATOR
from transformers import Trainer, TrainingArguments

from llm.arguments.commands.pretrain import parse_pretrain
from llm.pretraining.preflight import prepare

STEPS, BATCH, LENGTH = 30, 8, 256
SHARED = {"max_steps": STEPS, "per_device_train_batch_size": BATCH, "learning_rate": 1e-3}
SHARED |= {"warmup_steps": 10, "weight_decay": 0.1, "adam_beta2": 0.95, "logging_steps": 1}
FLAGS = (
    "--tokenizer_name_or_path HuggingFaceTB/SmolLM2-135M --num_layers 4 --hidden_size 256 "
    f"--num_attention_heads 4 --max_seq_length {LENGTH} --split 1 --do_train --save_strategy no "
    "--lr_scheduler_type cosine --min_learning_rate 0 --text_documents line --disable_tqdm"
)


def words(text: Path, out: Path) -> list[str]:
    flags = [f"--{key}={value}" for key, value in SHARED.items()]
    return [*FLAGS.split(), *flags, f"--input_dir={text}", f"--output_dir={out}"]


def stock(text: Path, out: Path) -> None:
    """Sculler gives only the first weights and the samples."""
    prepared = prepare(parse_pretrain(words(text, out)))
    samples = prepared.splits["train"].samples(range(STEPS * BATCH))
    tokens = (torch.from_numpy(np.concatenate(sample).astype(np.int64)) for sample in samples)
    rows = [{"input_ids": each, "labels": each} for each in tokens]
    settings = {"lr_scheduler_type": "cosine", "train_sampling_strategy": "sequential"}
    args = TrainingArguments(out, **SHARED, **settings, save_strategy="no", disable_tqdm=True)
    trainer = Trainer(prepared.load(), args, train_dataset=rows)
    results = {"results": trainer.train().metrics, "history": trainer.state.log_history}
    (out / "run.json").write_text(json.dumps(results))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="such as WikiText-2's valid.txt")
    parser.add_argument("--stock", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.stock:
        stock(args.text, args.stock)
        return
    print("| Trainer | Tokens/s | Ours, as a multiple | First loss | Last | Largest gap |")
    print("|---|---|---|---|---|---|")
    found = []
    for name in ("Sculler", "stock", "stock, with Sculler's allocator setting"):
        with tempfile.TemporaryDirectory() as out:
            command = [__file__, str(args.text), f"--stock={out}"]
            if name == "Sculler":
                command = ["-m", "llm.run_pretrain", *words(args.text, Path(out))]
            environment = os.environ | (ALLOCATOR if "allocator" in name else {})
            subprocess.run(
                [sys.executable, *command], env=environment, check=True, capture_output=True
            )
            run = json.loads(Path(out, "run.json").read_text())
        speed = STEPS * BATCH * LENGTH / run["results"]["train_runtime"]
        losses = np.array([log["loss"] for log in run["history"] if "loss" in log])
        found.append((speed, losses))
        ratio, gap = found[0][0] / speed, np.abs(found[0][1] - losses).max()
        cells = f"{speed:,.0f} | {ratio:.2f} | {losses[0]:.4f} | {losses[-1]:.4f} | {gap:.1e}"
        print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
