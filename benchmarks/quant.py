"""Quantizes SmolLM2-135M by each recipe, ours and the peers', and scores what was saved.

All calibrate on the first 32 windows of 512 tokens of WikiText-2's valid.txt. Perplexity is of the
first 16 windows of test.txt, and of Dolly's text. Exports and scores stay in the work folder, and
what is there is not run again. For the times, run nothing else meanwhile.
"""

import argparse
import json
import os
import sys
from pathlib import Path

from huggingface_hub import snapshot_download
from peers import ALLOCATOR, python_for, run_or_exit

from llm.arguments import InferenceArgument, TaskArgument
from llm.console import reuse_freed_memory
from llm.evaluation import evaluate
from llm.inference import load_pretrained

HERE = Path(__file__).resolve().parent
MODEL = "HuggingFaceTB/SmolLM2-135M"

_INT4 = "--do_ptq --quant_type weight_only_int4 --group_size 64"
_BALANCED = (
    "--shift --shift_all_linears --shift_step 8 --smooth --smooth_all_linears --smooth_step 8"
)
_TRAINING = "--per_device_train_batch_size 1 --bf16 false --evaluation_strategy no"
OURS = {
    "rounding": _INT4,
    "rounding-asym": f"{_INT4} --symmetric false",
    "awq": "sculler:config/smollm/awq.json",
    "qat": f"sculler:config/smollm/qat.json {_TRAINING}",
    "plain-gptq": "--do_gptq --group_size 64 --auto_clip false --gptq_correction false",
    "gptq": "sculler:config/smollm/gptq.json",
    "gptq-asym": "sculler:config/smollm/gptq_asym.json",
    "w8a8": "sculler:config/smollm/w8a8.json",
    "default": "--do_ptq",
    "static": "--do_ptq --ptq_step 8 --smooth false",
    "static-balanced": f"--do_ptq --ptq_step 8 {_BALANCED}",
}
THEIRS = ("llmcompressor-sym", "llmcompressor-asym", "llmcompressor-w8a8", "gptqmodel-sym")


def export(name: str, model: str, text: Path, out: Path) -> None:
    environment = dict(os.environ)
    if name in OURS:
        config = [word for word in OURS[name].split() if word.endswith(".json")]
        command = [sys.executable, "-m", "llm.run_quant", *config, "--model_name_or_path", model]
        # The peers score nothing as they quantize.
        command += ["--output_dir", str(out), "--no_do_eval", "--max_perplexity_ratio=0"]
        if name != "default":
            command += ["--dataset_name_or_path", str(text), "--max_length=512"]
            command += ["--max_samples=32", "--per_device_train_batch_size=4"]
        command += OURS[name].split()[len(config) :]
    else:
        tool, recipe = name.split("-")
        command = [str(python_for(tool, HERE / ".peers")), str(HERE / "quant_peer.py")]
        command += [tool, recipe, model, str(text), str(out)]
        environment |= ALLOCATOR
    run_or_exit(name, command, cwd=out.parent, env=environment)


def perplexities(model: str, texts: list[Path]) -> list[float]:
    loaded = load_pretrained(InferenceArgument(model_name_or_path=model, dequantize=True))
    tasks = [
        TaskArgument(
            task=["ppl"],
            data_path=[str(text)],
            ppl_length=512,
            limit=16,
            ppl_protocol="whole_windows",
        )
        for text in texts
    ]
    return [evaluate(*loaded, task).results["ppl_perplexity"] for task in tasks]


def dolly_text(file: Path, out: Path) -> Path:
    rows = map(json.loads, file.read_text("utf-8").splitlines()[:200])
    parts = (row[key] for row in rows for key in ("instruction", "context", "response"))
    out.write_text("\n\n".join(filter(None, parts)), "utf-8")
    return out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wikitext", type=Path, help="the folder with valid.txt and test.txt")
    parser.add_argument("dolly", type=Path, help="Dolly, as JSON Lines")
    parser.add_argument("work", type=Path, help="a folder for the exports")
    parser.add_argument("--only", nargs="+", choices=(names := ["float", *OURS, *THEIRS]))
    parser.add_argument("--no-scores", action="store_true", help="only quantize")
    args = parser.parse_args()
    reuse_freed_memory()
    (work := args.work.resolve()).mkdir(parents=True, exist_ok=True)
    model = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    texts = [args.wikitext / "test.txt", dolly_text(args.dolly, work / "dolly.txt")]

    print("| Recipe | Seconds | WikiText-2 | Dolly |\n|---|---|---|---|")
    for name in args.only or names:
        out, scores, cells = work / name, work / f"{name}.json", [""]
        if name != "float":
            if not (out / "run.json").exists():
                export(name, model, args.wikitext.resolve() / "valid.txt", out)
            results = json.loads((out / "run.json").read_text())["results"]
            cells = [f"{results['runtime'] + results.get('train_runtime', 0):.1f}"]
        if not (scores.exists() or args.no_scores):
            scores.write_text(
                json.dumps(perplexities(model if name == "float" else str(out), texts))
            )
        if scores.exists():
            cells += [f"{score:.2f}" for score in json.loads(scores.read_text())]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
