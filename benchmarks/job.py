"""One timed run of the benchmark's job, by one tool, in that tool's own environment.

The job: LoRA of rank 32 and alpha 64 on every linear layer, in fp32, without dropout or
recompute, with loss on replies, for one epoch, at 16 examples a step.
"""

import argparse
import functools
import importlib.metadata
import json
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback

ROOT = Path(__file__).resolve().parents[1]
RANK, ALPHA, MAX_LENGTH, STEP_SIZE, LEARNING_RATE = 32, 64, 2048, 16, 1e-4


class Stopwatch(TrainerCallback):
    """Times the training loop alone, the same way in every tool."""

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.start = time.perf_counter()

    def on_train_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        self.result = {
            "seconds": time.perf_counter() - self.start,
            "peak_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
            "steps": state.global_step,
            "losses": [log["loss"] for log in state.log_history if "loss" in log],
            "trainable": sum(p.numel() for p in model.parameters() if p.requires_grad),
        }


def run_sculler(model: str, data: str, common: dict[str, Any]) -> dict[str, Any]:
    from llm.run_finetune import main

    config = common | {"model_name_or_path": model, "dataset_name_or_path": data}
    config |= {"lora": True, "lora_rank": RANK, "lora_alpha": ALPHA, "max_length": MAX_LENGTH}
    config |= {"do_train": True, "device": "cpu"}
    if status := main([f"--{key}={value}" for key, value in config.items()]):
        sys.exit(status)
    record = json.loads(Path(common["output_dir"], "run.json").read_text())
    return {
        "computed_tokens": record["results"]["train_computed_tokens"],
        "supervised_tokens": record["data"]["train"]["supervised_tokens"],
    }


def run_trl(model: str, data: str, common: dict[str, Any]) -> None:
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM
    from trl import SFTConfig, SFTTrainer

    lines = Path(data).read_text("utf-8").split("\n")
    chats = [json.loads(line)["messages"] for line in lines if line.strip()]
    rows = [{"prompt": chat[:-1], "completion": chat[-1:]} for chat in chats]
    SFTTrainer(
        AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32),
        SFTConfig(
            **common, max_length=MAX_LENGTH, use_cpu=True, bf16=False, gradient_checkpointing=False
        ),
        train_dataset=Dataset.from_list(rows),
        peft_config=LoraConfig(
            task_type="CAUSAL_LM", r=RANK, lora_alpha=ALPHA, target_modules="all-linear"
        ),
    ).train()


def run_swift(model: str, data: str, common: dict[str, Any]) -> None:
    from swift import SftArguments, sft_main

    arguments = SftArguments(
        **common | {"report_to": ["none"]},
        model=model,
        model_type=json.loads(Path(model, "config.json").read_text())["model_type"],
        template="chatml",
        dataset=[data],
        split_dataset_ratio=0,
        max_length=MAX_LENGTH,
        tuner_type="lora",
        target_modules=["all-linear"],
        lora_rank=RANK,
        lora_alpha=ALPHA,
        lora_dropout=0,
        torch_dtype="float32",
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
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--tune-allocator", action="store_true")
    options = parser.parse_args()

    sys.path.insert(0, str(ROOT))
    if options.tune_allocator:
        from llm.console import reuse_freed_memory

        reuse_freed_memory()
    # All three tools build on this class, and not all of them take callbacks from outside.
    stopwatch, build = Stopwatch(), Trainer.__init__

    def build_with_stopwatch(trainer: Any, *args: Any, **kwargs: Any) -> None:
        build(trainer, *args, **kwargs)
        trainer.add_callback(stopwatch)

    Trainer.__init__ = functools.wraps(build)(build_with_stopwatch)

    with tempfile.TemporaryDirectory() as output:
        common = {
            "output_dir": output,
            "per_device_train_batch_size": options.batch,
            "gradient_accumulation_steps": STEP_SIZE // options.batch,
            "num_train_epochs": 1,
            "learning_rate": LEARNING_RATE,
            "lr_scheduler_type": "linear",
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": "none",
        }
        counts = TOOLS[options.tool](options.model, options.data, common) or {}
    packages = {options.tool, "transformers", "peft", "torch"}
    versions = {name: importlib.metadata.version(name) for name in sorted(packages)}
    Path(options.result).write_text(json.dumps(stopwatch.result | counts | {"versions": versions}))


if __name__ == "__main__":
    main()
