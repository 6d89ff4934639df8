"""Loads each standard export with a reader that we did not write, and compares it with ours.

The Hugging Face formats are of SmolLM2-135M cut to two layers, and go through transformers with
gptqmodel or compressed-tensors. GGUF is of the whole model, and goes through llama.cpp.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

HERE = Path(__file__).resolve().parent
MODEL = "HuggingFaceTB/SmolLM2-135M"
_INT8, _INT4 = "--do_ptq --quant_type weight_only_int8", "--do_ptq --quant_type weight_only_int4"
EXPORTS = {
    "GPTQ, 4 bits": "--do_gptq",
    "GPTQ, 4 bits, asymmetric, some layers skipped": (
        "--do_gptq --symmetric false --skip_list_names layers.1.mlp"
    ),
    "GPTQ, 8 bits": f"{_INT8} --export_format gptq --group_size 64",
    "AWQ": "--do_awq",
    "AWQ, symmetric, some layers skipped": "--do_awq --symmetric --skip_list_names down_proj",
    "compressed-tensors, W4A16": _INT4,
    "compressed-tensors, W8A16": _INT8,
    "compressed-tensors, W8A8 dynamic": "--do_ptq --act_quant_method dynamic --smooth",
    "compressed-tensors, W8A8 static": "--do_ptq --act_quant_method avg --smooth",
}
GGUF = {"F16": "--do_ptq --quant_type float16", "Q8_0": _INT8, "Q4_0": _INT4}


def quantize(flags: str, model: str, text: Path, out: Path) -> None:
    from llm.run_quant import main

    data = [f"--dataset_name_or_path={text}", "--max_length=256", "--max_samples=4"]
    if main([*flags.split(), f"--model_name_or_path={model}", f"--output_dir={out}", *data]):
        sys.exit(f"Quantizing with {flags} failed.")


@torch.no_grad()
def read_as_others_do(folder: Path) -> None:
    """Runs in the peer's environment, where Sculler is not installed."""
    tokens = torch.load(folder / "tokens.pt")
    for export in sorted(folder.glob("export*")):
        model = AutoModelForCausalLM.from_pretrained(export, dtype=torch.float32, device_map="cpu")
        torch.save(model(tokens).logits, export / "logits.pt")


@torch.no_grad()
def compare_logits(tokens: torch.Tensor, text: Path, folder: Path) -> list[str]:
    from peers import python_for

    from llm.arguments import InferenceArgument
    from llm.inference import load_pretrained

    AutoModelForCausalLM.from_pretrained(MODEL, num_hidden_layers=2).save_pretrained(
        folder / "base"
    )
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder / "base")
    for number, flags in enumerate(EXPORTS.values()):
        quantize(flags, str(folder / "base"), text, folder / f"export{number}")
    torch.save(tokens, folder / "tokens.pt")
    python = python_for("gptqmodel", HERE / ".peers")
    subprocess.run([python, __file__, "--read", folder], cwd=folder, check=True, stdout=sys.stderr)
    lines = ["| Export | Relative difference of the logits |", "|---|---|"]
    for number, name in enumerate(EXPORTS):
        export = folder / f"export{number}"
        ours = load_pretrained(InferenceArgument(model_name_or_path=str(export)))[0](tokens).logits
        theirs = torch.load(export / "logits.pt").float()
        lines.append(f"| {name} | {(ours - theirs).norm() / ours.norm():.1e} |")
    return lines


@torch.no_grad()
def compare_perplexity(tokens: torch.Tensor, text: Path, folder: Path, program: Path) -> list[str]:
    """llama.cpp scores the second half of each window. transformers reads the same file."""
    lines = ["| GGUF | llama.cpp's perplexity | transformers' |", "|---|---|---|"]
    for kind, flags in GGUF.items():
        quantize(f"{flags} --export_format gguf", MODEL, text, out := folder / kind)
        name = f"model-{kind}.gguf"
        command = [str(each) for each in (program, "-m", out / name, "-f", text, "-c", 512)]
        run = subprocess.run(
            [*command, "--chunks", "4"], capture_output=True, text=True, check=True
        )
        theirs = re.findall(r"(?:\[4\]|PPL = )([\d.]+)", run.stdout + run.stderr)[0]
        model = AutoModelForCausalLM.from_pretrained(out, gguf_file=name, dtype=torch.float32)
        labels = tokens.masked_fill(torch.arange(512) <= 256, -100)
        lines.append(f"| {kind} | {theirs} | {model(tokens, labels=labels).loss.exp():.4f} |")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="a text file, such as WikiText-2's test.txt")
    parser.add_argument("--llama-perplexity", type=Path, help="that program of llama.cpp's")
    parser.add_argument("--read", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.read:
        read_as_others_do(args.path)
        return
    text = args.path.read_text("utf-8")[:20_000]
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL).encode(text)[:2048]).view(4, 512)
    with tempfile.TemporaryDirectory() as scratch:
        (short := Path(scratch, "text.txt")).write_text(text, "utf-8")
        lines = compare_logits(tokens[:1, :128], short, Path(scratch))
        if args.llama_perplexity:
            lines += ["", *compare_perplexity(tokens, short, Path(scratch), args.llama_perplexity)]
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
