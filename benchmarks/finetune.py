"""Races one LoRA job in Sculler, ms-swift and TRL, on JSON Lines files of `messages`.

Each peer gets its own environment, and each run its own process and cores. As many runs as there
are cores for go at the same time, so that a machine whose speed drifts slows all tools alike. Linux
only. Run nothing else meanwhile, and compare only figures from one table.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from queue import SimpleQueue
from statistics import mean, median
from typing import Any

from huggingface_hub import snapshot_download
from peers import ALLOCATOR, python_for
from shapes import attention_operations, config_of, layer_weights
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from workloads import Workload, from_file, read_rows, reasoning_chats

HERE = Path(__file__).resolve().parent
PEERS = ["ms-swift", "trl"]
Result = dict[str, Any]


@dataclass(frozen=True)
class Setting:
    tool: str
    tuned_allocator: bool = False
    padded: bool = False

    def __str__(self) -> str:
        notes = [", with Sculler's allocator setting"] * self.tuned_allocator
        return "".join([self.tool, *notes, *[", at batch size 4"] * self.padded])


OURS = Setting("sculler")


def measure(work: Workload, setting: Setting, peers: Path, cores: list[int]) -> Result | None:
    feed = work.ours if setting == OURS else work.theirs
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch, "result.json")
        command = ["taskset", "-c", ",".join(map(str, cores)), python_for(setting.tool, peers)]
        command += [HERE / "job.py", setting.tool, work.model, feed.data, result]
        command += [f"--batch={4 if setting.padded else feed.batch}", *["--bf16"] * work.bf16]
        command += [f"--rows-per-step={feed.rows_per_step}", f"--max-length={work.max_length}"]
        command += [f"--template={work.template}"] * bool(work.template)
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": str(len(cores))}
        environment |= ALLOCATOR if setting.tuned_allocator else {}
        words = list(map(str, command))
        run = subprocess.run(words, cwd=scratch, env=environment, capture_output=True, text=True)
        if run.returncode:
            print(f"{work.name}: {setting} failed:\n{run.stderr[-2000:]}", file=sys.stderr)
            return None
        found = json.loads(result.read_text())
    figures = f"{found['seconds']:.1f} s ({found['cpu_seconds']:.1f} s of CPU)"
    print(f"{work.name}: {setting}: {figures}, {found['peak_gib']:.2f} GiB", file=sys.stderr)
    return found


def operations(work: Workload, ours: Result) -> float:
    """Of the products that the job needs. Padding, shared tokens and masked scores are none."""
    tokenizer = AutoTokenizer.from_pretrained(work.model)
    config = AutoConfig.from_pretrained(work.model)
    chats = [row["messages"] for row in read_rows(work.theirs.data)]
    template = work.template and work.template.read_text("utf-8")
    rows = sorted(tokenizer.apply_chat_template(chats, chat_template=template, return_dict=False))
    # Sorted, each row shares the most with the one before it.
    shared = [0, *(len(os.path.commonprefix(pair)) for pair in pairwise(rows))]  # noqa: RUF071
    pairs = sum(len(row) ** 2 - start**2 for row, start in zip(rows, shared, strict=True)) / 2
    computed, supervised = ours["computed_tokens"], ours["supervised_tokens"]
    by_token = (4 * layer_weights(config) + 6 * ours["trainable"]) * computed
    unread = 4 * 3 * config.hidden_size * config.intermediate_size * (computed - supervised)
    head = 4 * config.vocab_size * config.hidden_size * supervised
    return by_token - unread + head + attention_operations(config, pairs)


def report(work: Workload, results: dict[Setting, list[Result]]) -> str:
    def middle(setting: Setting, key: str) -> float:
        return median(result[key] for result in results[setting])

    lines = [work.name, "", "| Tool | Runs | Seconds | Time / Sculler's | Peak GiB | Mean loss |"]
    lines.append("|---|---|---|---|---|---|")
    for setting, runs in results.items():
        cells = [str(setting), str(len(runs)), "failed", "", "", ""]
        if runs:
            seconds = middle(setting, "seconds")
            ratio = f"{seconds / middle(OURS, 'seconds'):.2f}" if results[OURS] else ""
            peak, loss = middle(setting, "peak_gib"), mean(runs[0]["losses"])
            cells[2:] = f"{seconds:.1f}", ratio, f"{peak:.2f}", f"{loss:.3f}"
        lines.append(f"| {' | '.join(cells)} |")
    if results[OURS]:
        first = results[OURS][0]
        needed = operations(work, first)
        rate = needed / middle(OURS, "seconds")
        lines += ["", f"Sculler computed {first['computed_tokens']:,} tokens, which need"]
        lines[-1] += f" {needed / 1e12:.2f} TFLOP, with its {first['kernels']} kernels. That is:"
        for library in ("torch", "oneDNN"):
            peak = middle(OURS, f"{library}_rate")
            lines.append(
                f"- {rate / peak:.0%} of {library}'s product rate, {peak / 1e9:.0f} GFLOP/s"
            )
    versions = {s.tool: runs[0]["versions"] for s, runs in results.items() if runs}
    return "\n".join(["", *lines, "", f"Versions: {versions}", ""])


def race(workloads: list[Workload], options: argparse.Namespace) -> bool:
    """Prints each workload's table, and returns whether every run ended well."""
    free: SimpleQueue[list[int]] = SimpleQueue()
    cores = sorted(os.sched_getaffinity(0))
    size = min(options.cores, len(cores))
    for start in range(0, len(cores) - size + 1, size):
        free.put(cores[start : start + size])

    def run(work: Workload, setting: Setting) -> Result | None:
        own = free.get()
        try:
            return measure(work, setting, options.peers.resolve(), own)
        finally:
            free.put(own)

    usual = [*map(Setting, options.only), OURS]
    once = [Setting(peer, tuned_allocator=True) for peer in options.only[:1]]
    once += [Setting("trl", padded=True)] * options.padded
    order = [*usual, *once, *usual * (options.rounds - 1)]
    with ThreadPoolExecutor(min(free.qsize(), len(usual))) as pool:
        runs = [[pool.submit(run, work, setting) for setting in order] for work in workloads]
        for work, own in zip(workloads, runs, strict=True):
            results: dict[Setting, list[Result]] = {setting: [] for setting in (OURS, *order)}
            for setting, each in zip(order, own, strict=True):
                results[setting] += filter(None, [each.result()])
            print(report(work, results), flush=True)
    return all(each.result() for own in runs for each in own)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", nargs="*", help="files to train on in fp32; FILE:N takes the first N rows")
    add("--bf16", nargs="+", default=[], metavar="FILE", help="files to train on in bf16")
    add("--larger", metavar="FILE", help="a file for a random model of Qwen2.5-0.5B's shape")
    add("--chats", type=Path, metavar="GSM8K", help="GSM8K's JSON Lines, for ten-turn chats")
    add("--conversations", type=int, default=16, help="how many of those chats")
    add(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a Llama or Qwen2 with a ChatML template, as ms-swift is told to expect",
    )
    add("--peers", type=Path, default=HERE / ".peers", help="the folder of their environments")
    add("--only", nargs="*", choices=PEERS, default=PEERS, help="these peers")
    add("--padded", action="store_true", help="add TRL at batch size 4, which needs 18 GiB")
    add("--rounds", type=int, default=3, help="the runs of each tool, of which the median counts")
    add("--cores", type=int, default=1, help="the cores of each run")
    options = parser.parse_args()
    given = [*options.data, *options.bf16, *filter(None, [options.larger, options.chats])]
    if not given or not all(Path(str(file).partition(":")[0]).is_file() for file in given):
        parser.error("give files that exist")
    if min(options.rounds, options.cores, options.conversations) < 1:
        parser.error("--rounds, --cores and --conversations must be at least 1")
    model = options.model
    if not Path(model).is_dir():
        model = snapshot_download(model, allow_patterns=["*.json", "*.txt", "model*.safetensors"])
    model = str(Path(model).resolve())
    for tool in {*options.only, *["trl"] * options.padded}:
        python_for(tool, options.peers.resolve())

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        workloads = [from_file(file, model, folder) for file in options.data]
        workloads += [from_file(file, model, folder, bf16=True) for file in options.bf16]
        if options.chats:
            workloads.append(reasoning_chats(options.chats, options.conversations, model, folder))
        if options.larger:
            larger = folder / "larger"
            AutoModelForCausalLM.from_config(config_of("0.5B")).save_pretrained(larger)
            AutoTokenizer.from_pretrained(model).save_pretrained(larger)
            work = from_file(options.larger, str(larger), folder)
            workloads.append(replace(work, name=f"{work.name}, 0.5B"))
        return int(not race(workloads, options))


if __name__ == "__main__":
    sys.exit(main())
