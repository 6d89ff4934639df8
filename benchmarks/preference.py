"""Races DPO with LoRA in Sculler and in TRL, on a JSON Lines file of prompt, chosen and rejected.

TRL's settings are tried once each. Its fastest and Sculler then take turns, each in a new process.
The time covers tokenizing, the reference's scores and one epoch, but not loading the model. Linux
only. Run nothing else meanwhile.
"""

import argparse
import json
import random
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from peers import run_on_cpu
from workloads import read_rows

HERE = Path(__file__).resolve().parent
RANK, ALPHA, STEP_SIZE, MAX_LENGTH = 8, 16, 8, 2048


class Setting(NamedTuple):
    tool: str
    batch: int
    precomputes: bool = False
    tunes_allocator: bool = False

    def __str__(self) -> str:
        notes = {
            "precomputed reference": self.precomputes,
            "Sculler's allocator setting": self.tunes_allocator,
        }
        return ", ".join(
            [
                self.tool,
                f"batch {self.batch} x {STEP_SIZE // self.batch}",
                *filter(notes.get, notes),
            ]
        )


TRL_SETTINGS = [
    Setting("trl", 1),
    Setting("trl", 1, tunes_allocator=True),
    Setting("trl", 1, precomputes=True),
    Setting("trl", 2),
]


def common_arguments(setting: Setting, folder: Path) -> dict[str, Any]:
    return {
        "output_dir": str(folder / "out"),
        "per_device_train_batch_size": setting.batch,
        "gradient_accumulation_steps": STEP_SIZE // setting.batch,
        "num_train_epochs": 1,
        "learning_rate": 1e-4,
        "beta": 0.1,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
    }


def run_sculler(setting: Setting, name: str, data: Path, folder: Path) -> tuple[float, Any]:
    sys.path.insert(0, str(HERE.parent))
    from llm.arguments import DataArgument, ModelArgument, TrainingArguments
    from llm.console import reuse_freed_memory
    from llm.data import load_splits
    from llm.modeling import load_model, load_tokenizer
    from llm.training import SFTTrainer

    reuse_freed_memory()  # as the command does
    model_args = ModelArgument(model_name_or_path=name, lora=True, lora_rank=RANK, lora_alpha=ALPHA)
    args = TrainingArguments(
        stage="dpo", do_train=True, device="cpu", **common_arguments(setting, folder)
    )
    data_args = DataArgument(
        dataset_name_or_path=str(data), max_length=MAX_LENGTH, data_cache=str(folder / "cache")
    )
    model, tokenizer = load_model(model_args, args), load_tokenizer(model_args)
    start = time.perf_counter()
    train = load_splits(data_args, tokenizer, stage="dpo")["train"]
    trainer = SFTTrainer(model, args, train_dataset=train, processing_class=tokenizer)
    trainer.train()
    return time.perf_counter() - start, trainer


def run_trl(setting: Setting, name: str, data: Path, folder: Path) -> tuple[float, Any]:
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import DPOConfig, DPOTrainer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    args = DPOConfig(
        **common_arguments(setting, folder),
        max_length=MAX_LENGTH,
        precompute_ref_log_probs=setting.precomputes,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
    )
    lora = LoraConfig(task_type="CAUSAL_LM", r=RANK, lora_alpha=ALPHA, target_modules="all-linear")
    start = time.perf_counter()
    rows = Dataset.from_list(read_rows(data))
    trainer = DPOTrainer(
        model, args=args, train_dataset=rows, processing_class=tokenizer, peft_config=lora
    )
    trainer.train()
    return time.perf_counter() - start, trainer


def write_sample(source: Path, count: int, path: Path) -> None:
    """As messages, since TRL applies the chat template only to those."""
    rows = read_rows(source)
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    chats = (
        {key: [{"role": role, "content": row[key]}] for key, role in roles.items()}
        for row in random.Random(0).sample(rows, min(count, len(rows)))
    )
    path.write_text("".join(json.dumps(chat) + "\n" for chat in chats), "utf-8")


def run_job(job: dict[str, Any]) -> None:
    setting, folder = Setting(*job["setting"]), Path.cwd()
    run = run_sculler if setting.tool == "sculler" else run_trl
    seconds, trainer = run(setting, job["model"], Path(job["data"]), folder)
    losses = [log["loss"] for log in trainer.state.log_history if "loss" in log]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    result = {"seconds": seconds, "peak_gib": peak, "loss": statistics.mean(losses)}
    (folder / "result.json").write_text(json.dumps(result))


def measure(setting: Setting, model: str, data: Path, peers: Path) -> dict[str, float]:
    job = json.dumps({"setting": setting, "model": model, "data": str(data)})
    words = [HERE / "preference.py", "--job", job]
    result = run_on_cpu(setting.tool, words, peers, setting.tunes_allocator)
    print(f"{setting}: {result['seconds']:.1f} s, {result['peak_gib']:.2f} GiB", file=sys.stderr)
    return result


def table(results: dict[Setting, list[dict[str, float]]], ours: Setting) -> str:
    medians = {
        setting: {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        for setting, runs in results.items()
    }
    lines = [
        "| Run | Runs | Seconds | Times Sculler's | Peak GiB | Sculler's share of it | Mean loss |",
        "|---|---|---|---|---|---|---|",
    ]
    for setting, each in medians.items():
        slower, share = (
            each["seconds"] / medians[ours]["seconds"],
            medians[ours]["peak_gib"] / each["peak_gib"],
        )
        cells = [
            f"{each['seconds']:.1f}",
            f"{slower:.2f}",
            f"{each['peak_gib']:.2f}",
            f"{share:.2f}",
        ]
        lines.append(
            f"| {setting} | {len(results[setting])} | {' | '.join(cells)} | {each['loss']:.3f} |"
        )
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--pairs", type=int, default=64, help="a random sample of so many")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each of the two rivals")
    parser.add_argument("--batch", type=int, default=1, choices=[1, 2, 4, 8], help="Sculler's")
    parser.add_argument(
        "--trl-settings", type=int, default=len(TRL_SETTINGS), help="try only the first so many"
    )
    parser.add_argument(
        "--peers", type=Path, default=HERE / ".peers", help="if TRL is not installed"
    )
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args(argv)
    if options.job:
        run_job(options.job)
        return
    if not (options.data and options.data.is_file()):
        parser.error("give a file that exists")
    model = str(Path(options.model).resolve()) if Path(options.model).is_dir() else options.model
    with tempfile.TemporaryDirectory() as folder:
        write_sample(options.data, options.pairs, data := Path(folder, "pairs.jsonl"))
        ours = Setting("sculler", options.batch)
        settings = [ours, *TRL_SETTINGS[: options.trl_settings]]
        results = {setting: [measure(setting, model, data, options.peers)] for setting in settings}
        best = min(settings[1:], key=lambda setting: results[setting][0]["seconds"])
        for setting in [ours, best] * (options.rounds - 1):
            results[setting].append(measure(setting, model, data, options.peers))
    print(table(results, ours))


if __name__ == "__main__":
    main()
