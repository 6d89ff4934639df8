"""How much of a light tuning's gain is left when stock transformers reloads the saved model.

It tunes SmolLM2-135M-Instruct, which comes in bf16, with the shipped configs at low learning rates.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from llm import cli
from llm.arguments import DataArgument
from llm.data import load_splits

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LIGHT = ("--max_steps", 4, "--evaluation_strategy", "no", "--no_load_best_model_at_end")


def sculler(*words: Any) -> None:
    if status := cli.main(list(map(str, words))):
        raise SystemExit(status)


def load(folder: Any, dtype: Any = torch.float32) -> Any:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


@torch.no_grad()
def dev_loss(model: Any, dev: Any) -> float:
    total = count = 0
    for example in map(dev.example, range(len(dev))):
        tokens = torch.tensor(example.tokens).long()[None]
        labels = tokens.where(torch.tensor(example.supervised), -100)
        targets = int(example.supervised[1:].sum())
        total += model(input_ids=tokens, labels=labels).loss.item() * targets
        count += targets
    return total / count


def compare(title: str, exact: Any, folder: Path, dev: Any) -> None:
    first, tuned = dev_loss(load(MODEL), dev), dev_loss(exact, dev)
    for weight in exact.parameters():
        weight.data = weight.data.bfloat16().float()
    as_saved = load(folder, "auto")
    # Computing in bf16 moves any model's loss, so each is compared with the base in its own dtype.
    losses = {
        "rounded to the nearest, in fp32": (first, dev_loss(exact, dev)),
        "as saved, in fp32": (first, dev_loss(load(folder), dev)),
        f"as saved, in its own {as_saved.dtype}": (
            dev_loss(load(MODEL, as_saved.dtype), dev),
            dev_loss(as_saved, dev),
        ),
    }
    print(f"{title}: the loss goes from {first:.4f} to {tuned:.4f}")
    for name, (base, loss) in losses.items():
        print(f"  {name}: {loss:.4f}, {(base - loss) / (first - tuned):.1%} of the gain")


def main() -> None:
    rows = DataArgument(dataset_name_or_path="sculler:samples/tickets")
    dev = load_splits(rows, AutoTokenizer.from_pretrained(MODEL))["dev"]
    with tempfile.TemporaryDirectory() as folder:
        full = Path(folder, "full")
        config = "sculler:config/smollm/{}.json".format
        sculler("finetune", config("sft"), *LIGHT, "--learning_rate", 2e-6, "--output_dir", full)
        compare("Full tuning", load(full / "checkpoint-4"), full, dev)
        reported = json.loads((full / "run.json").read_text())["results"]["eval_loss"]
        print(f"  the run reported {reported:.4f}")
        for rate in (2e-5, 1.5e-4):
            adapter, merged = Path(folder, f"adapter-{rate}"), Path(folder, f"merged-{rate}")
            keys = ("--learning_rate", rate, "--output_dir", adapter)
            sculler("finetune", config("lora"), *LIGHT, *keys)
            sculler("merge", config("merge"), "--lora_path", adapter, "--output_dir", merged)
            exact = PeftModel.from_pretrained(load(MODEL), adapter).merge_and_unload()
            compare(f"A merged adapter, at {rate}", exact, merged, dev)


if __name__ == "__main__":
    main()
