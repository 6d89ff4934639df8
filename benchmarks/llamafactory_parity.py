"""Compares Sculler with LLaMA-Factory on the same YAML files: keys, tokens, labels and first loss.

    python benchmarks/llamafactory_parity.py PEER/bin/python

PEER is a venv with LLaMA-Factory, whose python runs this same file. Both tools train one step on
the same rows, in fp32, from one saved adapter whose B is not zero.
"""

import argparse
import collections
import dataclasses
import importlib.machinery
import json
import subprocess
import sys
import tempfile
import types
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
INSTRUCT, BASE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"
ROWS, IGNORE = 4, -100
SYSTEM = {"default_system": "You are a helpful assistant."}
TRAINED: dict[str, dict[str, Any]] = {
    "replies": {"template": "smollm2", **SYSTEM},
    "train_on_prompt": {"template": "smollm2", "train_on_prompt": True, **SYSTEM},
}
TOKENIZED: dict[str, dict[str, Any]] = {
    # It comes first, since the peer keeps a default_system for the rest of its process.
    "no system prompt": {"template": "smollm2"},
    "mask_history": {"template": "smollm2", "mask_history": True, **SYSTEM},
    **{
        f"base model, {family}": {"template": family, "model_name_or_path": BASE}
        for family in ("default", "alpaca", "qwen", "mistral", "llama2")
    },
}


def prepare(folder: Path) -> None:
    """Writes the model in fp32, the adapter, the data, and a YAML file for each case."""
    import peft
    import torch
    import transformers
    import yaml

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(INSTRUCT, dtype=torch.float32)
    model.save_pretrained(folder / "model")
    transformers.AutoTokenizer.from_pretrained(INSTRUCT).save_pretrained(folder / "model")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_alpha=16)
    adapted = peft.get_peft_model(model, config)
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.02)
    adapted.save_pretrained(folder / "adapter")

    lines = (ROOT / "llm/samples/chat/train.json").read_text("utf-8").splitlines()
    chats = [json.loads(line)["messages"] for line in lines]
    rows = [{"messages": [m for m in chat if m["role"] != "system"]} for chat in chats]
    (folder / "chat.json").write_text(json.dumps(rows))
    entry: dict[str, Any] = {"file_name": "chat.json", "formatting": "sharegpt"}
    entry["columns"] = {"messages": "messages"}
    tags = {"role": "role", "content": "content", "user": "user", "assistant": "assistant"}
    entry["tags"] = {f"{tag}_tag": word for tag, word in tags.items()}
    (folder / "dataset_info.json").write_text(json.dumps({"chat": entry}))

    common = {
        "stage": "sft",
        "finetuning_type": "lora",
        "do_train": True,
        "max_steps": 1,
        "use_cpu": True,
        "model_name_or_path": str(folder / "model"),
        "output_dir": str(folder / "out"),
        "dataset": "chat",
        "dataset_dir": str(folder),
        "max_samples": ROWS,
        "per_device_train_batch_size": ROWS,
        "logging_steps": 1,
        "save_strategy": "no",
        "overwrite_output_dir": True,
        "overwrite_cache": True,
        "disable_tqdm": True,
    }
    for case, keys in (TOKENIZED | TRAINED).items():
        adapter = {"adapter_name_or_path": str(folder / "adapter")} if case in TRAINED else {}
        (folder / f"{case}.yaml").write_text(yaml.safe_dump(common | adapter | keys))


def peer_results(keys: dict[str, Any], trains: bool) -> dict[str, Any]:
    """LLaMA-Factory's rows for a config, and with `trains` its loss."""
    # It imports torchaudio, which text never needs, and whose build may not suit this torch.
    import transformers  # noqa: F401

    if "torchaudio" not in sys.modules:
        sys.modules["torchaudio"] = stand_in = types.ModuleType("torchaudio")
        stand_in.__spec__ = importlib.machinery.ModuleSpec("torchaudio", None)
    from llamafactory.data import get_dataset, get_template_and_fix_tokenizer
    from llamafactory.hparams import get_train_args
    from llamafactory.model import load_tokenizer
    from llamafactory.train.tuner import run_exp

    model_args, data_args, args, *_ = get_train_args(dict(keys))
    loaded = load_tokenizer(model_args)
    template = get_template_and_fix_tokenizer(loaded["tokenizer"], data_args)
    data = get_dataset(template, model_args, data_args, args, "sft", **loaded)["train_dataset"]
    found = {"rows": [{key: row[key] for key in ("input_ids", "labels")} for row in data]}
    if trains:
        run_exp(keys)
        results = Path(keys["output_dir"], "train_results.json")
        found["loss"] = json.loads(results.read_text())["train_loss"]
    return found


def run_peer(folder: Path) -> None:
    import yaml

    found: dict[str, Any] = {}
    for case in TOKENIZED | TRAINED:
        keys = yaml.safe_load((folder / f"{case}.yaml").read_text())
        found[case] = peer_results(keys, trains=case in TRAINED)
    from llamafactory.hparams import parser

    fields = [field for cls in parser._TRAIN_ARGS for field in dataclasses.fields(cls)]
    found["keys"] = [field.name for field in fields if field.init]
    (folder / "peer.json").write_text(json.dumps(found))


def differences(ours: Any, theirs: list[dict[str, list[int]]], tokenizer: Any) -> str:
    for own, peer in zip(ours, theirs, strict=True):
        pairs = zip(own["input_ids"], peer["input_ids"], strict=False)
        if own["input_ids"] != peer["input_ids"]:
            at = next((i for i, (a, b) in enumerate(pairs) if a != b), len(own["input_ids"]))
            a, b = (
                tokenizer.decode(row["input_ids"][max(at - 3, 0) : at + 2]) for row in (own, peer)
            )
            return f"token ids differ, first at {a!r} here and {b!r} there"
    alone: collections.Counter[str] = collections.Counter()
    for own, peer in zip(ours, theirs, strict=True):
        # Nothing predicts the first token, whatever its label.
        for a, b in zip(own["labels"][1:], peer["labels"][1:], strict=True):
            if a != b:
                where = "there" if a == IGNORE else "here"
                alone[f"{tokenizer.decode([max(a, b)])!r} learned only {where}"] += 1
    labels = "; ".join(f"{what}, {count} times" for what, count in alone.items())
    return f"token ids equal; {labels or 'labels equal'}"


def stock_loss(folder: Path, rows: list[dict[str, list[int]]]) -> float:
    """The mean over predicted tokens, a row at a time and in float64."""
    import peft
    import torch
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    model, losses = peft.PeftModel.from_pretrained(base, folder / "adapter").double(), []
    with torch.no_grad():
        for row in rows:
            logits = model(torch.tensor([row["input_ids"]])).logits[0, :-1]
            labels = torch.tensor(row["labels"][1:])
            each = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
            losses.append(each[labels != IGNORE])
    return torch.cat(losses).mean().item()


def compare(folder: Path) -> None:
    from llm.arguments.commands.finetune import FINETUNE_CLASSES, parse_finetune
    from llm.arguments.compat.translation import KEYS, rule_for
    from llm.data import Examples, load_splits
    from llm.modeling import load_model, load_tokenizer
    from llm.training import SFTTrainer

    peer = json.loads((folder / "peer.json").read_text())
    fields = {field.name: field for cls in FINETUNE_CLASSES for field in dataclasses.fields(cls)}
    unknown = [k for k in peer["keys"] if not (k in fields or k in KEYS or rule_for(k, fields))]
    report = [f"{len(peer['keys'])} keys, of which unknown here: {', '.join(unknown) or 'none'}"]
    for case in TOKENIZED | TRAINED:
        argv = [str(folder / f"{case}.yaml"), "--output_dir", str(folder / "ours")]
        model_args, data_args, args, *_ = parse_finetune(
            [*argv, "--data_cache", str(folder / "cache")]
        )
        tokenizer = load_tokenizer(model_args)
        own, rows = load_splits(data_args, tokenizer, ["train"])["train"], peer[case]["rows"]
        report.append(f"{case}: {differences(own, rows, tokenizer)}")
        if case in TRAINED:
            counts = (sum(x != IGNORE for r in rows for x in r["labels"][i:]) for i in (0, 1))
            report.append("  it has {} labels, of which {} are predicted".format(*counts))
            report.append(
                f"  first loss, stock PEFT in float64 on its tokens: {stock_loss(folder, rows)!r}"
            )
            report.append(f"  first loss, LLaMA-Factory: {peer[case]['loss']!r}")
            for whose, data in (("its", Examples.from_rows(rows)), ("our", own)):
                model = load_model(model_args, args)
                trainer = SFTTrainer(model, args, train_dataset=data, processing_class=tokenizer)
                loss = trainer.train().training_loss
                report.append(f"  first loss, Sculler on {whose} tokens and labels: {loss!r}")
    print("", *report, sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the python of a venv that has LLaMA-Factory")
    parser.add_argument("--as-peer", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_peer:
        run_peer(options.as_peer)
        return
    sys.path.insert(0, str(ROOT))
    with tempfile.TemporaryDirectory() as scratch:
        prepare(Path(scratch))
        command = [options.python, __file__, options.python, "--as-peer", scratch]
        subprocess.run(command, check=True)
        compare(Path(scratch))


if __name__ == "__main__":
    main()
