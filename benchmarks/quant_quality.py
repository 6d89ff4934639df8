"""Compares our exports with llama.cpp's and AutoRound's, by KL divergence on unseen text.

SmolLM2-135M is calibrated on the first 32 windows of 512 tokens of WikiText-2's valid.txt, and
scored on four such windows each of GSM8K, MMLU's history passages and Python source. GGUF files
are scored by llama-perplexity, and the others in the same way here: on each window's second half.
The wide model is calibrated on 8 windows. Everything runs on one thread, and what
is already in the work folder is not run again.
"""

import argparse
import csv
import json
import os
import re
import resource
import sys
from pathlib import Path

import torch
from peers import ALLOCATOR, python_for, run_or_exit
from quant_variants import VARIANTS
from transformers import AutoModelForCausalLM, AutoTokenizer

from llm.arguments import InferenceArgument
from llm.inference import load_pretrained

HERE = Path(__file__).resolve().parent
MODEL, LENGTH = "HuggingFaceTB/SmolLM2-135M", 512
# Each recipe's flags. `VARIANT:RECIPE` runs one on a model of `quant_variants.py`.
OURS = {
    "iq4_nl": "--do_gptq --quant_type iq4_nl",
    "q4_k_m": "--do_gptq --quant_type q4_k_m",
    "iq4_nl-rounded": "--quant_type iq4_nl --auto_clip false",
    "mix-rounded": "--export_format gguf --target_size_mb 91.7 --auto_clip false",
    "iq4_nl-no-data": "--quant_type iq4_nl",
    "gptq": "--do_gptq",
}
RUNS = (
    *("llama-iq4_nl", "iq4_nl", "llama-q4_k_m", "q4_k_m", "iq4_nl-rounded", "mix-rounded"),
    "iq4_nl-no-data",
    *("wide:llama-q4_k_m", "wide:q4_k_m", "autoround", "gptq", "rotated:gptq"),
)


def run(*command: object) -> tuple[str, float]:
    """A command's output, and its CPU seconds."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    environment = os.environ | ALLOCATOR | {"OMP_NUM_THREADS": "1"}
    printed = run_or_exit(str(command[0]), command, env=environment)
    return printed, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def write_texts(args: argparse.Namespace) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def first(text: str, tokens: int) -> str:
        return tokenizer.decode(tokenizer.encode(text[: 8 * tokens], verbose=False)[:tokens])

    sums = map(json.loads, args.gsm8k.read_text("utf-8").splitlines())
    with args.mmlu.open(encoding="utf-8") as file:
        history = "\n\n".join(row[0] for row in csv.reader(file))
    code = Path(argparse.__file__).read_text("utf-8")
    texts = (
        "\n\n".join(f"{row['question']}\n{row['answer']}" for row in sums),
        history,
        code[code.index("class HelpFormatter") :],
    )
    # A few more tokens than whole windows, in case llama.cpp cuts the text differently.
    unseen = "".join(first(text, 4 * LENGTH) for text in texts) + "\n" * 8 + " the end" * 8
    (args.work / "unseen.txt").write_text(unseen, "utf-8")
    calibration = first(args.wikitext.read_text("utf-8"), 32 * LENGTH + 8)
    (args.work / "calibration.txt").write_text(calibration, "utf-8")


class Bench:
    """The runs on one model."""

    def __init__(self, args: argparse.Namespace, variant: str) -> None:
        self.programs, self.folder, self.model = args.llama_cpp, args.work / variant, MODEL
        self.calibration, self.unseen = args.work / "calibration.txt", args.work / "unseen.txt"
        self.windows = 8 if variant == "wide" else 32
        if variant:
            self.model = str(self.folder / "model")
            if not Path(self.model).exists():
                original = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
                VARIANTS[variant](original).save_pretrained(self.model)
                AutoTokenizer.from_pretrained(MODEL).save_pretrained(self.model)

    def result(self, name: str) -> dict[str, float]:
        if not (saved := self.folder / f"{name}.json").exists():
            out, seconds = self._export(name)
            scores = self._score_gguf(out) if out.suffix == ".gguf" else self._score_folder(out)
            saved.write_text(json.dumps(scores | {"seconds": seconds}))
        return json.loads(saved.read_text())

    def _export(self, name: str) -> tuple[Path, float]:
        out = self.folder / name
        if name == "autoround":
            python, script = python_for("auto-round", HERE / ".peers"), HERE / "quant_autoround.py"
            return out, run(python, script, self.model, self.calibration, out)[1]
        if name.startswith("llama-"):
            imatrix, out = self.folder / "imatrix.gguf", out.with_suffix(".gguf")
            if not imatrix.exists():
                text = "-f", self.calibration, "--chunks", self.windows
                self._llama("imatrix", self._f16(), *text, "--no-ppl", "-o", imatrix)
            kind, program = name.removeprefix("llama-"), self.programs / "llama-quantize"
            return out, run(program, "--imatrix", imatrix, self._f16(), out, kind, 1)[1]
        data = "--dataset_name_or_path", self.calibration, "--max_length", LENGTH
        batches = "--max_samples", self.windows, "--per_device_train_batch_size", 4
        calibration = () if name.endswith("no-data") else (*data, *batches, "--bf16")
        seconds = self._quant(out, *calibration, *OURS[name].split())
        return next(out.glob("*.gguf"), out), seconds

    def _quant(self, out: Path, *flags: object) -> float:
        paths = "--model_name_or_path", self.model, "--output_dir", out
        # The peers score nothing as they quantize.
        return run(
            sys.executable, "-m", "llm.run_quant", *paths, "--max_perplexity_ratio=0", *flags
        )[1]

    def _f16(self) -> Path:
        if not (file := self.folder / "f16/model-F16.gguf").exists():
            self._quant(file.parent, "--quant_type", "float16", "--export_format", "gguf")
        return file

    def _llama(self, program: str, model: Path, *flags: object) -> str:
        return run(self.programs / f"llama-{program}", "-m", model, "-c", LENGTH, "-t", 1, *flags)[
            0
        ]

    def _score_gguf(self, file: Path) -> dict[str, float]:
        base = "--kl-divergence-base", self.folder / "base.kld"
        if not base[1].exists():
            self._llama("perplexity", self._f16(), "-f", self.unseen, *base)
        printed = self._llama("perplexity", file, *base, "--kl-divergence")
        found = re.findall(r"Mean +KLD: +(\S+) ± +(\S+).*Same top p: +(\S+)", printed, re.DOTALL)
        kl, error, top = map(float, found[0])
        return {"mb": file.stat().st_size / 1e6, "kl": kl, "error": error, "top": top}

    @torch.no_grad()
    def _score_folder(self, folder: Path) -> dict[str, float]:
        # In fp32, since bf16's own rounding would add to the KL.
        (exact, tokenizer), (rounded, _) = (
            load_pretrained(
                InferenceArgument(model_name_or_path=path, dtype="float32", dequantize=is_export)
            )
            for path, is_export in ((MODEL, False), (str(folder), True))
        )
        tokens = torch.tensor(tokenizer.encode(self.unseen.read_text("utf-8")))
        kls, agree = [], []
        for window in tokens[: 12 * LENGTH].view(12, 1, LENGTH):
            p, q = (
                model(window, logits_to_keep=LENGTH // 2).logits[0, :-1].log_softmax(-1)
                for model in (exact, rounded)
            )
            kls.append((p.exp() * (p - q)).sum(-1))
            agree.append(p.argmax(-1) == q.argmax(-1))
        kl, top = torch.cat(kls), 100 * torch.cat(agree).float().mean().item()
        return {"kl": kl.mean().item(), "error": kl.std().item() / len(kl) ** 0.5, "top": top}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wikitext", type=Path, help="WikiText-2's valid.txt")
    parser.add_argument("gsm8k", type=Path, help="GSM8K's test.jsonl")
    parser.add_argument("mmlu", type=Path, help="MMLU's high_school_world_history_test.csv")
    parser.add_argument("llama_cpp", type=Path, help="the folder with llama.cpp's programs")
    parser.add_argument("work", type=Path, help="a folder for the exports")
    parser.add_argument("--only", nargs="+", choices=RUNS, default=RUNS)
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    write_texts(args)
    print("| Run | MB | KL | Same top token | CPU seconds |\n|---|---|---|---|---|")
    for each in args.only:
        variant, _, name = each.rpartition(":")
        got = Bench(args, variant).result(name)
        size = f"{got['mb']:.1f}" if "mb" in got else ""
        kl = f"{got['kl']:.4f} ± {got['error']:.4f}"
        print(f"| {each} | {size} | {kl} | {got['top']:.1f}% | {got['seconds']:.0f} |", flush=True)


if __name__ == "__main__":
    main()
