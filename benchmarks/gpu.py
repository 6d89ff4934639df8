"""Races Sculler, the stock Trainer and Liger, on random models of Qwen2.5's shapes.

It needs one CUDA device with bf16, and no network. `--toy` runs the same code anywhere. Liger runs
if it is installed. It patches transformers' classes, so each tool has a process of its own.
"""

import argparse
import gc
import importlib.util
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from peft import LoraConfig, get_peft_model
from shapes import config_of
from torch.nn.utils.rnn import pad_sequence

from llm.arguments import TrainingArguments
from llm.modeling.devices import describe_hardware
from llm.training import SFTTrainer

Rows = list[dict[str, list[int]]]
WARM_UP_STEPS = 2


class Job(NamedTuple):
    shape: str
    # With LoRA, on rows like the *mixed* workload's; or in full, on whole windows, as pre-training.
    is_lora: bool
    batch: int
    accumulation: int
    longest: int
    steps: int

    def __str__(self) -> str:
        method = "LoRA" if self.is_lora else "pre-training"
        return f"{self.shape}, {method}, {self.batch} x {self.accumulation}"


class Entrant(NamedTuple):
    tool: str
    # Whether its batches are rows of similar lengths, which leaves little padding.
    grouped: bool = False

    def __str__(self) -> str:
        return f"{self.tool}, grouped by length" if self.grouped else self.tool


class Result(NamedTuple):
    tokens_per_second: float
    peak_gib: float
    loss: float


JOBS = [
    Job("0.5B", True, 16, 1, 1129, 12),
    Job("0.5B", True, 4, 2, 1129, 12),
    Job("7B", True, 4, 4, 1129, 6),
    Job("1.5B", False, 2, 2, 4096, 4),
]
TOYS = [Job("toy", True, 4, 4, 300, 2), Job("toy", False, 8, 2, 32, 2)]


class Stopwatch(transformers.TrainerCallback):
    def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
        getattr(torch, args.device.type).synchronize()
        self.start = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if state.global_step == state.max_steps:
            getattr(torch, args.device.type).synchronize()
            self.seconds = time.perf_counter() - self.start


def draw_rows(job: Job, steps: int, vocabulary: int) -> Rows:
    """For LoRA, a median of 143 tokens and a mean of about 230, with the last 40% supervised."""
    random, count = np.random.default_rng(steps), steps * job.batch * job.accumulation
    spread = torch.special.ndtri((torch.arange(count) + 0.5) / count).numpy()
    lengths = (143 * np.exp(spread)).clip(8, job.longest) if job.is_lora else [job.longest] * count
    rows = []
    for length in random.permutation(lengths):
        tokens = random.integers(vocabulary, size=int(length)).tolist()
        prompt = int(0.6 * length) if job.is_lora else 0
        rows.append({"input_ids": tokens, "labels": [-100] * prompt + tokens[prompt:]})
    return rows


def build(job: Job, device: torch.device) -> Any:
    transformers.set_seed(0)
    dtype = torch.bfloat16 if job.is_lora and device.type == "cuda" else torch.float32
    lora = LoraConfig(task_type="CAUSAL_LM", r=32, lora_alpha=64, target_modules="all-linear")
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config_of(job.shape), dtype=dtype)
        return get_peft_model(model, lora) if job.is_lora else model


def padded(rows: Rows) -> dict[str, torch.Tensor]:
    def column(name: str, filler: int) -> torch.Tensor:
        return pad_sequence([torch.tensor(row[name]) for row in rows], True, filler)

    tokens = column("input_ids", -1)
    mask = (tokens >= 0).long()
    return {"input_ids": tokens * mask, "attention_mask": mask, "labels": column("labels", -100)}


def trainer_for(job: Job, entrant: Entrant, model: Any, rows: Rows, out: str) -> Any:
    on_gpu = model.device.type == "cuda"
    keys: dict[str, Any] = {"output_dir": out, "num_train_epochs": 1, "bf16": on_gpu}
    keys |= {"per_device_train_batch_size": job.batch, "learning_rate": 1e-4}
    keys |= {"gradient_accumulation_steps": job.accumulation}
    keys |= {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    if entrant.tool == "Sculler":
        args = TrainingArguments(**keys, device=model.device.type)
        return SFTTrainer(model, args, train_dataset=rows)
    # cuDNN's attention is the fastest at one length, but plans anew for each other one.
    torch.backends.cuda.enable_cudnn_sdp(not job.is_lora)
    stock = transformers.TrainingArguments(
        **keys,
        use_cpu=not on_gpu,
        use_liger_kernel=entrant.tool == "Liger",
        train_sampling_strategy="group_by_length" if entrant.grouped else "random",
    )
    trainer = transformers.Trainer(model, stock, padded, rows)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def measure(job: Job, entrant: Entrant, device: torch.device) -> Result:
    """One pass over the job's rows, after a short run that loads and compiles the kernels."""
    model = build(job, device)
    for steps in (WARM_UP_STEPS, job.steps):
        rows = draw_rows(job, steps, model.config.vocab_size)
        with tempfile.TemporaryDirectory() as out:
            trainer = trainer_for(job, entrant, model, rows, out)
            trainer.add_callback(watch := Stopwatch())
            loss = trainer.train().training_loss
        trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
        del trainer
        gc.collect()
    peak = torch.cuda.max_memory_allocated() / 2**30 if device.type == "cuda" else 0
    return Result(sum(len(row["labels"]) for row in rows) / watch.seconds, peak, loss)


def take_turn(job: Job, entrant: Entrant, device: torch.device) -> Result | None:
    """None if it runs out of memory. It leaves the device empty for the next."""
    try:
        result = measure(job, entrant, device)
    except torch.OutOfMemoryError:
        result = None
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    return result


def race(job: Job, workers: dict[str, Any], device: torch.device, rounds: int) -> None:
    entrants = [Entrant(tool) for tool in workers]
    entrants += [Entrant(tool, True) for tool in workers if tool != "Sculler" and job.is_lora]
    results: dict[Entrant, list[Result]] = {entrant: [] for entrant in entrants}
    for entrant in entrants * rounds:
        if result := workers[entrant.tool].submit(take_turn, job, entrant, device).result():
            results[entrant].append(result)
    speeds = {each: [r.tokens_per_second for r in found] for each, found in results.items()}
    ours = statistics.median(speeds[entrants[0]] or [float("nan")])
    for entrant, found in results.items():
        cells = "out of memory | | | |"
        if found:
            own = speeds[entrant]
            speed, (_, peak, loss) = statistics.median(own), found[0]
            cells = f"{speed:,.0f} | {min(own):,.0f} to {max(own):,.0f} | {ours / speed:.2f}"
            cells += f" | {peak:.1f} | {loss:.3f}"
        print(f"| {job} | {entrant} | {cells} |", flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="tiny models, on the CPU")
    parser.add_argument("--rounds", type=int, default=3, help="the turns that each tool takes")
    options = parser.parse_args(argv)
    if not (options.toy or torch.cuda.is_available()):
        parser.error("there is no CUDA device. --toy runs without one")
    if not options.toy and torch.cuda.device_count() > 1:
        parser.error("the stock trainer would use every device. Set CUDA_VISIBLE_DEVICES=0")
    device, tools = torch.device("cpu" if options.toy else "cuda"), ["Sculler", "stock"]
    if not options.toy and importlib.util.find_spec("liger_kernel"):
        tools.append("Liger")
    spawn = multiprocessing.get_context("spawn")
    workers = {tool: ProcessPoolExecutor(1, spawn) for tool in tools}
    # All have started before any is timed.
    hardware, *_ = [
        started.result()
        for started in [worker.submit(describe_hardware, device) for worker in workers.values()]
    ]
    print(f"{hardware['device_name']}, {hardware['processor']}, torch {torch.__version__}\n")
    print("| Job | Trainer | Tokens/s | Range | Ours, as a multiple | Peak GiB | Mean loss |")
    print("|---|---|---|---|---|---|---|")
    for job in TOYS if options.toy else JOBS:
        race(job, workers, device, options.rounds)
    for worker in workers.values():
        worker.shutdown()


if __name__ == "__main__":
    main()
