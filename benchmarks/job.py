"""One timed run of the benchmark's job, by one tool, in that tool's own environment.

The job: LoRA of rank 32 and alpha 64 on every linear layer, without dropout or recompute, with
loss on replies, for one epoch.
"""

import argparse
import functools
import importlib.metadata
import json
import resource
import sys
import tempfile
import time
import timeit
from pathlib import Path
from statistics import median
from typing import Any

import torch
from transformers import Trainer, TrainerCallback

ROOT = Path(__file__).resolve().parents[1]
RANK, ALPHA, LEARNING_RATE = 32, 64, 1e-4


class Stopwatch(TrainerCallback):
    """Times the training loop alone, the same way in every tool.

    With a `dtype`, it also times a large product before each step, and leaves that time out.
    """

    def __init__(self, dtype: torch.dtype | None) -> None:
        self.dtype = dtype
        self.rates: dict[str, list[float]] = {}

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.start, self.cpu_start = time.perf_counter(), time.process_time()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if not self.dtype:
            return
        paused, cpu_paused = time.perf_counter(), time.process_time()
        x, weight = (torch.rand(rows, 576, dtype=self.dtype) for rows in (1024, 1536))
        products = {
            "torch": lambda: x @ weight.T,
            "oneDNN": lambda: torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], ""),
        }
        for name, product in products.items():
            times = timeit.repeat(product, number=1, repeat=6)[1:]
            self.rates.setdefault(name, []).extend(2 * x.numel() * len(weight) / t for t in times)
        self.start += time.perf_counter() - paused
        self.cpu_start += time.process_time() - cpu_paused

    def on_train_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        self.result = {
            "seconds": time.perf_counter() - self.start,
            "cpu_seconds": time.process_time() - self.cpu_start,
            **{f"{name}_rate": median(rates) for name, rates in self.rates.items()},
            "peak_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
            "steps": state.global_step,
            "losses": [log["loss"] for log in state.log_history if "loss" in log],
            "trainable": sum(p.numel() for p in model.parameters() if p.requires_grad),
        }


def dtype_of(job: argparse.Namespace) -> torch.dtype:
    return torch.bfloat16 if job.bf16 else torch.float32


def run_sculler(job: argparse.Namespace, common: dict[str, Any]) -> dict[str, Any]:
    from llm.run_finetune import main

    config = common | {"model_name_or_path": job.model, "dataset_name_or_path": job.data}
    config |= {"lora": True, "lora_rank": RANK, "lora_alpha": ALPHA, "max_length": job.max_length}
    config |= {"do_train": True, "device": "cpu"}
    config |= {"chat_template": job.template} if job.template else {}
    if status := main([f"--{key}={value}" for key, value in config.items()]):
        sys.exit(status)
    record = json.loads(Path(common["output_dir"], "run.json").read_text())
    if job.bf16 and any("no fast bf16" in fallback for fallback in record["fallbacks"]):
        sys.exit("This CPU has no bf16 products, so there is nothing to race.")
    return {
        "kernels": record["execution"]["kernels"],
        "computed_tokens": record["results"]["train_computed_tokens"],
        "supervised_tokens": record["data"]["train"]["supervised_tokens"],
    }


def run_trl(job: argparse.Namespace, common: dict[str, Any]) -> None:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM
    from trl import SFTConfig, SFTTrainer

    lines = Path(job.data).read_text("utf-8").split("\n")
    chats = [json.loads(line)["messages"] for line in lines if line.strip()]
    rows = [{"prompt": chat[:-1], "completion": chat[-1:]} for chat in chats]
    SFTTrainer(
        AutoModelForCausalLM.from_pretrained(job.model, dtype=dtype_of(job)),
        SFTConfig(**common, max_length=job.max_length, use_cpu=True, gradient_checkpointing=False),
        train_dataset=Dataset.from_list(rows),
        peft_config=LoraConfig(
            task_type="CAUSAL_LM", r=RANK, lora_alpha=ALPHA, target_modules="all-linear"
        ),
    ).train()


def run_swift(job: argparse.Namespace, common: dict[str, Any]) -> None:
    from swift import SftArguments, sft_main

    arguments = SftArguments(
        **common | {"report_to": ["none"]},
        model=job.model,
        model_type=json.loads(Path(job.model, "config.json").read_text())["model_type"],
        template="chatml",
        dataset=[job.data],
        split_dataset_ratio=0,
        max_length=job.max_length,
        loss_scale="last_round" if job.template else "default",
        tuner_type="lora",
        target_modules=["all-linear"],
        lora_rank=RANK,
        lora_alpha=ALPHA,
        lora_dropout=0,
        torch_dtype="bfloat16" if job.bf16 else "float32",
        use_cpu=True,
        check_model=False,
        gradient_checkpointing=False,
    )
    sft_main(arguments)


TOOLS: dict[str, Any] = {"sculler": run_sculler, "trl": run_trl, "ms-swift": run_swift}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("tool", "model", "data", "result"):
        parser.add_argument(name)
    for name in ("--batch", "--rows-per-step", "--max-length"):
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--template")
    options = parser.parse_args()

    sys.path.insert(0, str(ROOT))
    stopwatch = Stopwatch(dtype_of(options) if options.tool == "sculler" else None)
    # All three tools build on this class, and not all of them take callbacks from outside.
    build = Trainer.__init__

    def build_with_stopwatch(trainer: Any, *args: Any, **kwargs: Any) -> None:
        build(trainer, *args, **kwargs)
        trainer.add_callback(stopwatch)

    Trainer.__init__ = functools.wraps(build)(build_with_stopwatch)

    with tempfile.TemporaryDirectory() as output:
        common = {
            "output_dir": output,
            "per_device_train_batch_size": options.batch,
            "gradient_accumulation_steps": options.rows_per_step // options.batch,
            "bf16": options.bf16,
            "num_train_epochs": 1,
            "learning_rate": LEARNING_RATE,
            "lr_scheduler_type": "linear",
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": "none",
        }
        counts = TOOLS[options.tool](options, common) or {}
    packages = {options.tool, "transformers", "peft", "torch"}
    versions = {name: importlib.metadata.version(name) for name in sorted(packages)}
    Path(options.result).write_text(json.dumps(stopwatch.result | counts | {"versions": versions}))


if __name__ == "__main__":
    main()
