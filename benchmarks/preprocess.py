"""Times preprocessing against the tokenizer alone, at two sizes, and a billion tokens' indices."""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

from llm.arguments.commands.preprocess import PreprocessArgument
from llm.data.indexed.documents import find_corpus
from llm.data.indexed.files import IndexedFile, IndexedWriter
from llm.data.indexed.preprocessing import preprocess
from llm.data.indexed.samples import IndexCache, SampleWindows

TOKENIZER, COPIES = "HuggingFaceTB/SmolLM2-135M", 10


def measure(file: Path, tool: str) -> None:
    """In a process of its own, with every core. Loading the tokenizer is left out."""
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    if tool == "Sculler":
        args, start = PreprocessArgument(append_eod=True, disable_tqdm=True), time.perf_counter()
        preprocess([find_corpus(str(file))["train"]], args, tokenizer, [file.with_name("out")])
    else:
        texts = [json.loads(line)["text"] for line in file.read_text().splitlines()]
        encode = tokenizer if tool == "tokenizer" else tokenizer.backend_tokenizer.encode_batch_fast
        start = time.perf_counter()
        for first in range(0, len(texts), 1000):
            encode(texts[first : first + 1000])
    seconds = time.perf_counter() - start
    whose = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    print(seconds, max(resource.getrusage(who).ru_maxrss for who in whose) * 1024 / 1e6)


def index_seconds(folder: Path) -> float:
    """For documents of 200 tokens on average. The tokens' file is sparse."""
    lengths = np.random.default_rng(0).integers(1, 400, 5_000_000)
    writer = IndexedWriter(folder / "large", np.dtype("<u2"))
    writer.add(np.zeros(0), lengths)
    writer.finish()
    writer.close()
    os.truncate(folder / "large.bin", 2 * lengths.sum())
    start = time.perf_counter()
    file = IndexedFile(folder / "large")
    SampleWindows(
        file, range(len(file)), 1024, 0, IndexCache(folder / "cache"), keep_remainder=False
    )[0]
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="each line is a document")
    parser.add_argument("--tool", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.tool:
        measure(args.text, args.tool)
        return
    lines = [line for line in args.text.read_text("utf-8").splitlines() if line.strip()]
    rows = "".join(json.dumps({"text": line}) + "\n" for line in lines)
    print("| Tool | Input, MB | MB/s | Peak MB of any process |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "rows.jsonl")
        tools = ("tokenizer", "its Rust core", "Sculler")
        for tool, copies in [*((tool, COPIES) for tool in tools), ("Sculler", 10 * COPIES)]:
            with file.open("w") as out:
                out.writelines([rows] * copies)
            command = [sys.executable, __file__, str(file), f"--tool={tool}"]
            seconds, peak = map(float, subprocess.check_output(command, text=True).split())
            size = file.stat().st_size / 1e6
            print(f"| {tool} | {size:.0f} | {size / seconds:.2f} | {peak:.0f} |", flush=True)
        print(f"\nIndices for a billion tokens: {index_seconds(Path(folder)):.1f} s")


if __name__ == "__main__":
    main()
