"""Runs one of a peer's own examples in that tool and here: tokens, labels and first loss.

    python benchmarks/example_parity.py PEER/bin/python ms-swift/examples/train/lora_sft.sh
    python benchmarks/example_parity.py PEER/bin/python \\
        LLaMA-Factory/examples/train_lora/qwen3_lora_sft.yaml

PEER is a venv that has the tool, and its python runs this same file. The example gets
SmolLM2-135M-Instruct and four chats, which make one step, in float32 on the CPU.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import llamafactory_parity
import peer_configs

ROOT = Path(__file__).resolve().parents[1]


def example_keys(example: Path, folder: Path) -> dict[str, Any]:
    """The example's keys, with our model and data, for one short step."""
    step = {"max_steps": 1, "gradient_accumulation_steps": 1, "output_dir": str(folder / "out")}
    step |= {"per_device_train_batch_size": llamafactory_parity.ROWS, "logging_steps": 1}
    step |= {"use_cpu": True, "bf16": False, "dataloader_num_workers": 0, "report_to": "none"}
    if example.suffix == ".yaml":
        keys = dict(peer_configs.config_files(example.parent))[example.name] | step
        keys |= {"model_name_or_path": str(folder / "model"), "template": "smollm2"}
        keys |= {"dataset": "chat", "dataset_dir": str(folder), "preprocessing_num_workers": 1}
        # Without a system prompt, its copy of SmolLM2's template adds a full stop to the model's.
        return keys | llamafactory_parity.SYSTEM | {"plot_loss": False}
    keys = dict(peer_configs.swift_commands(example.parent))[f"{example.name}, sft 1"] | step
    keys |= {"model": str(folder / "model"), "model_type": "llama", "template": "chatml"}
    keys |= {"dataset": str(folder / "chat.json"), "dataset_num_proc": 1, "check_model": False}
    return keys | {"torch_dtype": "float32", "fp16": False}


def run_swift(keys: dict[str, Any]) -> dict[str, Any]:
    from swift.pipelines import SwiftSft

    run = SwiftSft([word for key, value in keys.items() for word in (f"--{key}", str(value))])
    chats = json.loads(Path(keys["dataset"]).read_text())
    loss = run.main()["log_history"][0]["loss"]
    run.template.set_mode("train")
    return {"rows": [run.template.encode(chat) for chat in chats], "loss": loss}


def run_llamafactory(keys: dict[str, Any]) -> dict[str, Any]:
    return llamafactory_parity.peer_results(keys, trains=True)


def compare(folder: Path) -> None:
    from llm.arguments.commands.finetune import parse_finetune
    from llm.data import Examples, load_splits
    from llm.modeling import load_model, load_tokenizer
    from llm.training import SFTTrainer

    peer = json.loads((folder / "peer.json").read_text())
    rows = [{key: row[key] for key in ("input_ids", "labels")} for row in peer["rows"]]
    flags = [f"--output_dir={folder}/ours", f"--data_cache={folder}/cache"]
    model_args, data_args, args, *_ = parse_finetune([str(folder / "example.json"), *flags])
    tokenizer = load_tokenizer(model_args)
    own = load_splits(data_args, tokenizer, ["train"])["train"]
    model = load_model(model_args, args)
    trainer = SFTTrainer(
        model, args, train_dataset=Examples.from_rows(rows), processing_class=tokenizer
    )
    loss = trainer.train().training_loss
    print(f"\n{llamafactory_parity.differences(own, rows, tokenizer)}")
    print(f"first loss on its labels: {peer['loss']!r} there, and {loss!r} here")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the python of a venv that has the tool")
    parser.add_argument("example", type=Path)
    parser.add_argument("--as-peer", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if folder := options.as_peer:
        run = run_llamafactory if options.example.suffix == ".yaml" else run_swift
        found = run(json.loads((folder / "example.json").read_text()))
        (folder / "peer.json").write_text(json.dumps(found))
        return
    sys.path.insert(0, str(ROOT))
    with tempfile.TemporaryDirectory() as scratch:
        llamafactory_parity.prepare(folder := Path(scratch))
        chats = json.loads((folder / "chat.json").read_text())[: llamafactory_parity.ROWS]
        (folder / "chat.json").write_text(json.dumps(chats))
        (folder / "example.json").write_text(json.dumps(example_keys(options.example, folder)))
        command = [options.python, __file__, options.python, options.example, "--as-peer", scratch]
        subprocess.run(command, check=True)
        compare(folder)


if __name__ == "__main__":
    main()
