"""Counts the bytes that each of 4 ranks holds between two micro-batches, under each stage."""

import argparse
import gc
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from typing import Any

import torch
from transformers import TrainerCallback

from llm.arguments import ModelArgument, TrainingArguments
from llm.modeling import load_model
from llm.modeling.loading.builder import build_skeleton
from llm.modeling.precision import Precision
from llm.parallel.plan import ParallelPlan
from llm.parallel.weight_shard import local_tensor
from llm.training import SFTTrainer
from llm.training.memory.estimate import static_bytes

MODEL, RANKS = ModelArgument(model_name_or_path="HuggingFaceTB/SmolLM2-135M"), 4
# ZeRO's bytes for each weight in fp32: to compute with, of gradients, and of the optimizer, whose
# part includes the master copy of a shard. In stage 3, that copy is the only one.
EXPECTED = {None: (4, 4, 8), "stage1": (4, 4, 3), "stage2": (4, 1, 3), "stage3": (1, 1, 2)}


def storages(tensors: Iterable[Any]) -> dict[int, int]:
    found = (local_tensor(tensor).untyped_storage() for tensor in tensors if not tensor.is_meta)
    return {storage.data_ptr(): storage.nbytes() for storage in found}


class Counter(TrainerCallback):
    """It walks every live tensor, so it trusts none of Sculler's own accounts."""

    def on_substep_end(self, args: Any, state: Any, control: Any, optimizer: Any, **_: Any) -> None:
        alive = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
        masters = [weight for group in optimizer.param_groups for weight in group["params"]]
        weights = storages(each for each in alive if isinstance(each, torch.nn.Parameter))
        moments = storages(t for each in optimizer.state.values() for t in each.values())
        gradients = storages(w.grad for w in alive if w.is_leaf and w.grad is not None)
        others = storages(alive).items() - (weights | moments | gradients).items()
        shards = storages(w for w in masters if hasattr(w, "to_local"))
        parts = (weights, gradients, moments, shards, dict(others))
        self.found = [sum(part.values()) for part in parts]


def measure(stage: str | None, out: str) -> None:
    sizes: dict[str, Any] = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    args = TrainingArguments(
        output_dir=out, sharding=stage, max_steps=2, save_strategy="no", disable_tqdm=True, **sizes
    )
    plan = ParallelPlan(build_skeleton(MODEL, Precision()), args)
    planned = static_bytes(plan, plan.runner(Precision()))
    rows = [{"input_ids": [n + 1] * 8, "labels": [n + 1] * 8} for n in range(16)]
    counter = Counter()
    trainer = SFTTrainer(load_model(MODEL, args), args, train_dataset=rows, callbacks=[counter])
    trainer.train()
    weights, gradients, moments, shards, others = max(trainer.ranks.gather(counter.found), key=sum)
    # What stays between micro-batches. The rest of the plan is for the moment when a layer runs.
    foreseen = [planned["weights"], planned["gradients"], planned["optimizer"]]
    if stage in ("stage1", "stage2"):
        weights, moments = weights - shards, moments + shards
        foreseen = [planned["gathered weights"], foreseen[1], foreseen[0] + foreseen[2]]
        foreseen[1] += planned["whole gradients"] * (stage == "stage1")
    count = sum(weight.numel() for weight in plan.model.parameters())
    columns = zip((weights, gradients, moments), EXPECTED[stage], foreseen, strict=True)
    cells = [f"{a / 1e6:.0f} / {b * count / 1e6:.0f} / {c / 1e6:.0f}" for a, b, c in columns]
    if trainer.ranks.rank == 0:
        print(f"| {stage or 'none'} | {' | '.join(cells)} | {others / 1e6:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stage", choices=["", *filter(None, EXPECTED)], help=argparse.SUPPRESS)
    parser.add_argument("--out", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if "RANK" in os.environ:
        measure(args.stage or None, args.out)
        return
    print("MB on the fullest rank: measured / expected / the dry run's\n")
    print("| Sharding | Weights | Gradients | Optimizer | Other tensors |\n|---|---|---|---|---|")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    for stage in EXPECTED:
        with tempfile.TemporaryDirectory() as out:
            command = [*torchrun, f"--nproc_per_node={RANKS}", __file__, f"--stage={stage or ''}"]
            run = subprocess.run([*command, f"--out={out}"], capture_output=True, text=True)
        if run.returncode:
            sys.exit(run.stderr[-3000:])
        print(next(line for line in run.stdout.splitlines() if line.startswith("|")), flush=True)


if __name__ == "__main__":
    main()
