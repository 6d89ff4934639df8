"""Times each method and recompute mode, and measures its peak memory, in a process of its own.

A step is two generated rows of 512 tokens, and the first of three steps is not timed. With
`--large`, it takes one QLoRA step of 2,048 tokens on a random model of Qwen2.5-1.5B's shape.
Flags that this script does not know go to `sculler finetune`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from memory import write_rows

RECOMPUTE = "--lora --recompute"
ROWS = {
    "LoRA": "--lora",
    "recompute core_attn": f"{RECOMPUTE} --recompute_granularity core_attn",
    "recompute full_attn": f"{RECOMPUTE} --recompute_granularity full_attn",
    "recompute full": RECOMPUTE,
    "recompute full, reentrant": f"{RECOMPUTE} --recompute_use_reentrant",
    "recompute uniform, 5 layers": f"{RECOMPUTE} --recompute_num_layers 5",
    "recompute block, 15 layers": f"{RECOMPUTE} --recompute_method block --recompute_num_layers 15",
    "fused projections": "--lora --fuse_attention_qkv --fuse_attention_ffn",
    "fast_path off": "--lora --fast_path false",
    "rsLoRA, LoRA+": "--rslora --lora_plus_scale 4",
    "DoRA": "--use_dora",
    "PiSSA": "--pissa",
    "AdaLoRA": "--adalora",
    "LongLoRA": "--longlora",
    "LoRA, NEFTune": "--lora --neftune",
    "LoRA, new tokens": "--lora --new_special_tokens <tool>",
    "QLoRA nf4": "--lora --weight_quantize_algo nf4",
    "QLoRA fp4": "--lora --weight_quantize_algo fp4",
    "QLoRA int8": "--lora --weight_quantize_algo weight_only_int8",
    "QLoRA int4": "--lora --weight_quantize_algo weight_only_int4",
    "Prefix": "--prefix_tuning",
    "LLaMA-Pro, 2 blocks": "--llamapro_num_new_blocks 2",
    "Full": "",
    "Full, 8-bit AdamW": "--optim adamw_8bit",
    "GaLore": "--use_galore",
    "GaLore, per parameter": "--use_galore --galore_optim_per_parameter",
}
LARGE = f"{RECOMPUTE} --weight_quantize_algo nf4 --per_device_train_batch_size 1 --max_steps 1"
# In a process of its own, since a child's peak memory starts at its parent's.
BUILD_LARGE = """
import sys
from transformers import AutoModelForCausalLM, Qwen2Config

config = Qwen2Config(
    vocab_size=151936, hidden_size=1536, intermediate_size=8960, num_hidden_layers=28,
    num_attention_heads=12, num_key_value_heads=2, tie_word_embeddings=True,
)
AutoModelForCausalLM.from_config(config, dtype="bfloat16").save_pretrained(sys.argv[1])
"""


def run(flags: list[str], length: int) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        write_rows(Path(scratch, "rows.json"), length)
        command = [sys.executable, "-m", "llm.run_finetune", "--do_train", "--disable_tqdm"]
        command += [f"--dataset_name_or_path={scratch}/rows.json", f"--data_cache={scratch}/cache"]
        command += [f"--output_dir={scratch}/out", f"--max_length={length}", "--save_strategy=no"]
        command += ["--long_rows=truncate", f"--src_length={length}"]
        command += ["--max_steps=3", "--per_device_train_batch_size=2", "--logging_steps=1", *flags]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"It failed: {' '.join(command)}")
        record = json.loads(Path(scratch, "out/run.json").read_text())
    speeds = [log["tokens_per_second"] for log in record["history"] if "loss" in log]
    speed = sum(speeds[1:] or speeds) / len(speeds[1:] or speeds)
    tokens = record["results"]["train_tokens"] // len(speeds)
    on_host = record["hardware"]["device"] == "cpu"
    peak = usage.ru_maxrss / 2**20 if on_host else record["results"]["peak_memory_gib"]
    trained = record["model"]["trainable_parameters"] / 1e6
    return f"{trained:.1f} | {tokens:,} | {tokens / speed:.1f} | {peak:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--large", action="store_true")
    options, flags = parser.parse_known_args()
    print("| Run | Trained, millions | Tokens a step | Seconds a step | Peak GiB |")
    if options.large:
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run([sys.executable, "-c", BUILD_LARGE, folder], check=True)
            model = [f"--model_name_or_path={folder}", f"--tokenizer_name_or_path={options.model}"]
            print(f"| 1.5B, nf4, recompute | {run([*model, *LARGE.split(), *flags], 2048)} |")
        return
    for name in options.only:
        model = [f"--model_name_or_path={options.model}"]
        print(f"| {name} | {run([*model, *ROWS[name].split(), *flags], 512)} |", flush=True)


if __name__ == "__main__":
    main()
