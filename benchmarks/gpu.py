"""Trains random models of Qwen2.5's shapes on random tokens, in Sculler and in a stock Trainer.

It needs one CUDA device with bf16, and no network. `--toy` runs the same code anywhere.
"""

import argparse
import gc
import tempfile
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from peft import LoraConfig, get_peft_model
from shapes import config_of
from torch.nn.utils.rnn import pad_sequence

from llm.arguments import TrainingArguments
from llm.modeling.devices import describe_hardware
from llm.pretraining.throughput import flops_per_token, known_peak
from llm.training import SFTTrainer

Rows = list[dict[str, list[int]]]
WARM_UP = 3


class Job(NamedTuple):
    shape: str
    # With LoRA, on rows like the *mixed* workload's; or in full, on whole windows, as pre-training.
    is_lora: bool
    batch: int
    longest: int
    steps: int = 16


JOBS = [Job("0.5B", True, 16, 1129), Job("7B", True, 4, 1129), Job("1.5B", False, 2, 4096)]
TOYS = [Job("toy", True, 4, 300, 4), Job("toy", False, 8, 32, 4)]


class Stopwatch(transformers.TrainerCallback):
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step in (WARM_UP, state.max_steps):
            getattr(torch, args.device.type).synchronize()
            self.end = np.array([time.perf_counter(), state.num_input_tokens_seen])
        if state.global_step == WARM_UP:
            self.start = self.end


def draw_rows(job: Job, vocabulary: int) -> Rows:
    """Each run of 16 rows has the same lengths, in an order of its own."""
    random = np.random.default_rng(0)
    # A median of 143 and a mean of about 230, with the last 40% of each row supervised.
    spread = torch.special.ndtri((torch.arange(16) + 0.5) / 16).numpy()
    lengths = (143 * np.exp(spread)).clip(max=job.longest) if job.is_lora else [job.longest] * 16
    rows = []
    for length in np.concatenate([random.permutation(lengths) for _ in range(job.steps)]):
        tokens = random.integers(vocabulary, size=int(length)).tolist()
        prompt = int(0.6 * length) * job.is_lora
        rows.append({"input_ids": tokens, "labels": [-100] * prompt + tokens[prompt:]})
    return rows


def build(job: Job, device: torch.device) -> Any:
    transformers.set_seed(0)
    dtype = torch.bfloat16 if job.is_lora and device.type == "cuda" else torch.float32
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config_of(job.shape), dtype=dtype)
    lora = LoraConfig(task_type="CAUSAL_LM", r=32, lora_alpha=64, target_modules="all-linear")
    return get_peft_model(model, lora) if job.is_lora else model


def padded(rows: Rows) -> dict[str, torch.Tensor]:
    def column(name: str, filler: int) -> torch.Tensor:
        return pad_sequence([torch.tensor(row[name]) for row in rows], True, filler)

    tokens = column("input_ids", -1)
    mask = (tokens >= 0).long()
    return {"input_ids": tokens * mask, "attention_mask": mask, "labels": column("labels", -100)}


def measure(job: Job, tool: str, device: torch.device) -> tuple[float, str]:
    """Tokens a second, and the table's other cells."""
    model, watch, on_gpu = build(job, device), Stopwatch(), device.type == "cuda"
    rows = draw_rows(job, model.config.vocab_size)
    lengths = np.array([len(row["labels"]) for row in rows[:16]])
    flops = flops_per_token(model, round((lengths**2).sum() / lengths.sum()))
    with tempfile.TemporaryDirectory() as out:
        keys: dict[str, Any] = {"output_dir": out, "max_steps": job.steps, "bf16": on_gpu}
        keys |= {"per_device_train_batch_size": job.batch, "learning_rate": 1e-4}
        keys |= {"gradient_accumulation_steps": 16 // job.batch}
        keys |= {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
        trainer: Any
        if tool == "Sculler":
            args = TrainingArguments(**keys, device=device.type)
            trainer = SFTTrainer(model, args, train_dataset=rows)
        else:
            stock = transformers.TrainingArguments(
                **keys, use_cpu=not on_gpu, train_sampling_strategy="sequential"
            )
            trainer = transformers.Trainer(model, stock, padded, rows)
            trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(watch)
        loss = trainer.train().training_loss
    seconds, tokens = watch.end - watch.start
    # Sculler shuffles, and counts. The stock trainer takes the rows in their order.
    speed = (tokens if tool == "Sculler" else lengths.sum() * (job.steps - WARM_UP)) / seconds
    peak = known_peak(device, torch.bfloat16)
    use = f"{speed * flops / peak / 1e12:.0%}" if peak else ""
    memory = f"{torch.cuda.max_memory_allocated() / 2**30:.1f}" if on_gpu else ""
    return speed, f"{use} | {memory} | {loss:.3f}"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="tiny models, on the CPU")
    is_toy = parser.parse_args(argv).toy
    if not (is_toy or torch.cuda.is_available()):
        parser.error("there is no CUDA device. --toy runs without one")
    if not is_toy and torch.cuda.device_count() > 1:
        parser.error("the stock trainer would use every device. Set CUDA_VISIBLE_DEVICES=0")
    device = torch.device("cpu" if is_toy else "cuda")
    print(f"{describe_hardware(device)['device_name']}, torch {torch.__version__}\n")
    print("| Job | Trainer | Tokens/s | Ours, as a multiple | MFU | Peak GiB | Mean loss |")
    print("|---|---|---|---|---|---|---|")
    for job in TOYS if is_toy else JOBS:
        name, speeds = f"{job.shape}, {'LoRA' if job.is_lora else 'pre-training'}", {}
        for tool in ("Sculler", "stock"):
            if not is_toy:
                gc.collect()
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()
                torch.backends.cuda.enable_cudnn_sdp(True)  # torch's default, which we turn off
            try:
                speeds[tool], rest = measure(job, tool, device)
            except torch.OutOfMemoryError:
                print(f"| {name} | {tool} | out of memory | | | | |", flush=True)
                continue
            ratio = f"{speeds['Sculler'] / speeds[tool]:.2f}" if "Sculler" in speeds else ""
            print(f"| {name} | {tool} | {speeds[tool]:,.0f} | {ratio} | {rest} |", flush=True)


if __name__ == "__main__":
    main()
