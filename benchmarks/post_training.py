"""Races GRPO or distillation with LoRA in Sculler and in TRL, on rows of question and answer.

`grpo` samples 8 replies to few-shot prompts. `distill` learns on the rows' answers, against TRL's
GKDTrainer, and `on_policy` on the student's samples, against its DistillationTrainer. The tools
take turns, each in a new process. The time is that of the steps, sampling included. Linux only.
"""

import argparse
import json
import random
import resource
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from peers import run_on_cpu
from workloads import read_rows

HERE = Path(__file__).resolve().parent
RANK, ALPHA, BATCH = 8, 16, 8


def length_reward(completions: list[str], **_: Any) -> list[float]:
    """Every group has an advantage, so that Sculler cannot leave any out."""
    return [len(text) + number / 100 for number, text in enumerate(completions)]


def make_rows(options: argparse.Namespace) -> list[dict[str, Any]]:
    """Each GRPO prompt has its own shots, so only a group's replies share their prompt."""
    rows, rng = read_rows(Path(options.data)), random.Random(0)
    if options.race == "grpo":
        picks = (rng.sample(rows, options.shots + 1) for _ in range(options.steps))
        shot = "Question: {question}\nAnswer: {answer}\n\n"
        return [
            {
                "prompt": "".join(map(shot.format_map, shots))
                + f"Question: {last['question']}\nAnswer:"
            }
            for *shots, last in picks
        ]
    chats = [
        [{"role": "user", "content": r["question"]}, {"role": "assistant", "content": r["answer"]}]
        for r in rng.sample(rows, BATCH * options.steps)
    ]
    return [{"messages": c} if options.race == "distill" else {"prompt": c[:1]} for c in chats]


def common_arguments(options: argparse.Namespace) -> dict[str, Any]:
    keys = {"output_dir": "out", "per_device_train_batch_size": BATCH, "max_steps": options.steps}
    keys |= {"learning_rate": 1e-5, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    keys["bf16"] = not options.fp32
    if options.race != "distill":
        keys["max_completion_length"] = options.reply_tokens
    return keys | {"grpo": {}, "distill": {"beta": 0.5}, "on_policy": {"beta": 1.0}}[options.race]


def sculler_trainer(options: argparse.Namespace) -> Any:
    sys.path.insert(0, str(HERE.parent))
    from llm.arguments import DataArgument, ModelArgument, TrainingArguments
    from llm.console import return_freed_memory, reuse_freed_memory
    from llm.data import load_splits
    from llm.modeling import load_model, load_tokenizer
    from llm.training import SFTTrainer

    keys: dict[str, Any] = {"stage": "grpo", "reward_funcs": [length_reward]}
    if options.race != "grpo":
        keys = {"stage": "distill", "teacher_model_name_or_path": options.teacher}
        keys |= {"lmbda": float(options.race == "on_policy"), "recompute": True}
    args = TrainingArguments(device="cpu", **keys, **common_arguments(options))
    (return_freed_memory if args.recompute else reuse_freed_memory)()  # as the command does
    model_args = ModelArgument(
        model_name_or_path=options.model, lora=True, lora_rank=RANK, lora_alpha=ALPHA
    )
    data_args = DataArgument(plain_text_prompts=options.race == "grpo", data_cache="cache")
    tokenizer, rows = load_tokenizer(model_args), make_rows(options)
    train = load_splits(data_args, tokenizer, data=rows, stage=args.data_stage)["train"]
    return SFTTrainer(load_model(model_args, args), args, train_dataset=train)


def trl_trainer(options: argparse.Namespace) -> Any:
    """Gradient checkpointing is off in the race for speed, and on in those for memory."""
    import torch
    import trl
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl.experimental import gkd

    def load(name: str) -> Any:
        dtype = torch.float32 if options.fp32 else torch.bfloat16
        return AutoModelForCausalLM.from_pretrained(name, dtype=dtype)

    keys: dict[str, Any] = common_arguments(options) | {"use_cpu": True, "report_to": "none"}
    keys["gradient_checkpointing"] = options.race != "grpo"
    lora = LoraConfig(task_type="CAUSAL_LM", r=RANK, lora_alpha=ALPHA, target_modules="all-linear")
    given = {"model": load(options.model), "peft_config": lora}
    given["train_dataset"] = Dataset.from_list(make_rows(options))
    given["processing_class"] = AutoTokenizer.from_pretrained(options.model)
    if options.race == "grpo":
        return trl.GRPOTrainer(args=trl.GRPOConfig(**keys), reward_funcs=length_reward, **given)
    given["teacher_model"] = load(options.teacher)
    if options.race == "distill":
        return gkd.GKDTrainer(args=gkd.GKDConfig(lmbda=0.0, **keys), **given)
    return trl.DistillationTrainer(args=trl.DistillationConfig(**keys), **given)


def run_job(options: argparse.Namespace) -> None:
    from transformers import TrainerCallback

    class Clock(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            self.began = time.perf_counter(), time.process_time()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            self.ended = time.perf_counter(), time.process_time()

    trainer = (sculler_trainer if options.tool == "sculler" else trl_trainer)(options)
    trainer.add_callback(clock := Clock())
    trainer.train()
    wall, cpu = ((b - a) / options.steps for a, b in zip(clock.began, clock.ended, strict=True))
    result = {"Seconds a step": wall, "CPU seconds a step": cpu}
    result["Peak GiB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    logs = [log for log in trainer.state.log_history if "loss" in log]
    name, key = (
        ("Reply tokens", "completions/mean_length") if options.race == "grpo" else ("Loss", "loss")
    )
    result[name] = statistics.mean(log[key] for log in logs)
    Path("result.json").write_text(json.dumps(result))


def measure(tool: str, options: argparse.Namespace) -> dict[str, float]:
    job = json.dumps(vars(options) | {"tool": tool})
    words = [HERE / "post_training.py", options.race, options.data, "--job", job]
    # TRL's GRPO is faster with Sculler's setting.
    tunes_allocator = tool == "trl" and options.race == "grpo"
    result = run_on_cpu(tool, words, Path(options.peers), tunes_allocator)
    print(tool, result, file=sys.stderr)
    return result


def table(results: dict[str, list[dict[str, float]]]) -> str:
    medians = {
        tool: {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        for tool, runs in results.items()
    }
    ours, theirs = medians.values()
    medians["TRL / Sculler"] = {key: theirs[key] / ours[key] for key in ours}
    rows = [["Tool", *ours], ["---"] * (len(ours) + 1)]
    rows += [[tool, *(f"{x:.3g}" for x in each.values())] for tool, each in medians.items()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main(argv: list[str] | None = None) -> None:
    def absolute(name: str) -> str:
        return str(Path(name).resolve()) if Path(name).exists() else name

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("race", choices=["grpo", "distill", "on_policy"])
    parser.add_argument("data", type=absolute, help="such as GSM8K's train.jsonl")
    parser.add_argument("--model", type=absolute, default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--teacher", type=absolute, default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument("--shots", type=int, default=2)
    parser.add_argument("--reply-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--fp32", action="store_true", help="in place of bf16")
    parser.add_argument("--peers", default=str(HERE / ".peers"), help="if TRL is not installed")
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args(argv)
    if options.job:
        run_job(argparse.Namespace(**options.job))
        return
    if not Path(options.data).is_file():
        parser.error("give a file that exists")
    results: dict[str, list[dict[str, float]]] = {"sculler": [], "trl": []}
    for tool in list(results) * options.rounds:
        results[tool].append(measure(tool, options))
    print(table(results))


if __name__ == "__main__":
    main()
