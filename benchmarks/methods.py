"""Tunes a real model by each method, and checks its held-out loss, its resume and its reload.

FILE is any data file. Each run takes 8 steps of 4 rows, and 16 rows are held out. The result is
reloaded by transformers, PEFT and bitsandbytes alone, in a process of its own.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from llm.arguments.commands.finetune import parse_finetune
from llm.data import load_splits
from llm.modeling import load_model, load_tokenizer
from llm.training import SFTTrainer

METHODS = {
    "Full": "--learning_rate 5e-5",
    "LoRA": "--lora",
    "rsLoRA": "--rslora",
    "LoRA+": "--lora_plus_scale 4 --learning_rate 2.5e-4",
    "DoRA": "--use_dora",
    "PiSSA": "--pissa --learning_rate 2e-4",
    "AdaLoRA": "--adalora --learning_rate 1e-2",
    "LongLoRA": "--longlora --model_max_length 16384",
    "LoRA, shifted attention": "--lora --shift_attn --model_max_length 192",
    "LoRA, NEFTune": "--lora --neftune",
    "LoRA, embeddings": "--lora --additional_target embed_tokens,lm_head --learning_rate 3e-4",
    "LoRA, new tokens": "--lora --new_special_tokens <tool>,</tool>",
    "Prefix": "--prefix_tuning --num_prefix_tokens 32 --learning_rate 3e-2",
    "GaLore": "--use_galore --galore_rank 64 --galore_optim_per_parameter --learning_rate 2e-4",
    "LLaMA-Pro": "--llamapro_num_new_blocks 2",
    "8-bit AdamW": "--optim adamw_8bit --learning_rate 5e-5",
    "QLoRA nf4": "--lora --weight_quantize_algo nf4 --weight_double_quant",
    "QLoRA fp4": "--lora --weight_quantize_algo fp4",
    "QLoRA int8": "--lora --weight_quantize_algo weight_only_int8",
    "QLoRA int4": "--lora --weight_quantize_algo weight_only_int4",
}
COMMON = (
    "--do_train --do_eval --evaluation_strategy no --val_size 16 --max_steps 8 --save_steps 6 "
    "--per_device_train_batch_size 4 --learning_rate 1e-3 --max_length 192 --long_rows drop "
    "--save_dtype float32 --device cpu --disable_tqdm"
)


def build(flags: list[str]) -> SFTTrainer:
    model_args, data_args, args, *_ = parse_finetune(flags)
    tokenizer = load_tokenizer(model_args)
    splits = load_splits(data_args, tokenizer, args.splits)
    data: dict[str, Any] = {"train_dataset": splits["train"], "eval_dataset": splits["dev"]}
    return SFTTrainer(load_model(model_args, args), args, processing_class=tokenizer, **data)


def measure(flags: list[str], scratch: Path) -> str:
    trainer = build([*flags, f"--output_dir={scratch / 'whole'}"])
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    tokens = torch.from_numpy(trainer.eval_dataset.example(0).tokens).long()[None]
    with torch.no_grad():
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        torch.save((inputs, trainer.model.eval()(**inputs).logits), scratch / "logits.pt")
    reload = [sys.executable, str(Path(__file__).with_name("reload.py")), str(scratch / "whole")]
    difference = json.loads(subprocess.check_output([*reload, str(scratch / "logits.pt")]))

    resume = f"--resume_from_checkpoint={scratch / 'whole/checkpoint-6'}"
    trainer = build([*flags, f"--output_dir={scratch / 'resumed'}", resume])
    trainer.train()
    trainer.save_model()
    saved = {file.read_bytes() for file in scratch.glob("*/*.safetensors")}
    return f"{before:.3f} | {after:.3f} | {difference:.0e} | {'yes' if len(saved) == 1 else 'NO'}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", choices=METHODS, default=list(METHODS))
    options = parser.parse_args()
    common = [f"--model_name_or_path={options.model}", f"--dataset_name_or_path={options.file}"]
    print("| Method | Loss before | after | Largest logit difference | Resumes bit for bit |")
    for name in options.only:
        with tempfile.TemporaryDirectory() as scratch:
            flags = [*common, *COMMON.split(), *METHODS[name].split()]
            print(f"| {name} | {measure(flags, Path(scratch))} |", flush=True)


if __name__ == "__main__":
    main()
