"""Measures each job at one size and at ten times that size. None should take over 12 times as long.

The models have a width of 64, so that the arithmetic does not hide what each layer costs besides.
Times are CPU seconds without Python's imports, and the best of several rounds.
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

from llm import cli
from llm.arguments.paths import PACKAGE_DIR
from llm.console import set_progress_bars
from llm.modeling.hub.hub_kernels import refusing_downloads

DATA = PACKAGE_DIR / "samples/tickets"
TOKENIZER = Path(__file__).resolve().parents[1] / "tests/release/d7723f5/stored/base"  # a small one


def run(verb: str, **keys: object) -> None:
    words = [verb, *(f"--{key}={value}" for key, value in keys.items())]
    with contextlib.redirect_stderr(io.StringIO()) as log, contextlib.redirect_stdout(log):
        status = cli.main(words)
    if status:
        raise SystemExit(log.getvalue())


def prepare(folder: Path, layers: int, prompts: int) -> dict[str, tuple[str, dict[str, object]]]:
    """Writes the inputs of every job, and returns each job's command and keys."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    base, adapter, small = folder / "base", folder / "adapter", folder / "small"
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    for count, place in ((1, small), (layers, base)):
        model = LlamaForCausalLM(
            LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=count, **sizes)
        )
        model.save_pretrained(place)
        tokenizer.save_pretrained(place)
    model.name_or_path = str(base)
    config = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    with refusing_downloads():  # PEFT imports bitsandbytes, which would ask the hub for a kernel
        get_peft_model(model, config).save_pretrained(adapter)
    to_megatron = {"model_name_or_path": base, "saver": "megatron", "tensor_parallel_degree": 2}
    run("convert", **to_megatron, output_dir=folder / "megatron")
    rows = ({"src": f"{number} " + "kettle " * 20} for number in range(prompts))
    (file := folder / "prompts.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    on_cpu = {"device": "cpu"}
    ptq = {"do_ptq": True, "quant_type": "weight_only_int8"}
    generate = {"model_name_or_path": small, "dataset_name_or_path": file, "max_new_tokens": 1}
    return {
        "convert from Megatron": ("convert", {"model_name_or_path": folder / "megatron"}),
        "convert to Megatron": ("convert", to_megatron),
        "merge": ("merge", {"lora_path": adapter}),
        "quant": ("quant", {"model_name_or_path": base, **ptq, **on_cpu}),
        "generate": ("generate", generate | on_cpu),
    }


def measure(verb: str, keys: dict[str, object], output: Path) -> tuple[float, float]:
    """CPU seconds and peak MB, in a child of its own."""
    start = time.process_time()
    run(verb, **keys, **{"output_file" if verb == "generate" else "output_dir": output})
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def checkpoint_bytes(model: Path, output: Path, steps: int) -> tuple[int, int]:
    """The size of the last checkpoint without its trainer_state.json, and of that file."""
    keys = {"max_steps": steps, "save_steps": steps, "logging_steps": 1, "device": "cpu"}
    keys |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1, "do_train": True}
    run("finetune", model_name_or_path=model, dataset_name_or_path=DATA, output_dir=output, **keys)
    sizes = {file.name: file.stat().st_size for file in output.glob(f"checkpoint-{steps}/*")}
    log = sizes.pop("trainer_state.json")
    return sum(sizes.values()), log


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--prompts", type=int, default=3300)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="a part of a job's name, or `checkpoint`")
    args = parser.parse_args()
    set_progress_bars(hidden=True)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        warm_up = prepare(root / "0", 2, 2)
        sizes = [prepare(root / str(n), n * args.layers, n * args.prompts) for n in (1, 10)]
        print("| Job | Small | Ten times | Ratio | Peak memory |\n|---|---|---|---|---|")
        for name in [name for name in warm_up if args.only in name]:
            measure(*warm_up[name], root / f"{name}.jsonl")  # it imports what the job needs
            best = []
            for size, jobs in enumerate(sizes):
                outputs = [root / f"{name}-{size}-{n}.jsonl" for n in range(args.rounds)]
                with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
                    rounds = pool.starmap(measure, [(*jobs[name], out) for out in outputs], 1)
                best.append(min(rounds))
            (small, low), (large, high) = best
            times = f"{small:.2f} s | {large:.2f} s | {large / small:.1f}"
            print(f"| {name} | {times} | {low:.0f} MB, {high:.0f} MB |", flush=True)
        if args.only in "checkpoint":
            for steps in (args.steps, 10 * args.steps):
                rest, log = checkpoint_bytes(root / "0/small", root / f"steps-{steps}", steps)
                print(f"Checkpoint of {steps} logs: {rest:,} bytes, and {log:,} in its log")


if __name__ == "__main__":
    main()
