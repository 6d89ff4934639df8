"""Times one LoRA job in Sculler, TRL and ms-swift, on JSON Lines files of `messages`.

Each peer gets its own environment, and each run its own process. Linux only. Run nothing else
meanwhile, and compare only figures from one run.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import timeit
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from peers import python_for
from shapes import attention_operations, config_of, layer_weights
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

HERE = Path(__file__).resolve().parent
PEERS = ["trl", "ms-swift"]


@dataclass(frozen=True)
class Setting:
    tool: str
    batch: int
    tuned_allocator: bool = False

    def __str__(self) -> str:
        allocator = ", Sculler's allocator setting" if self.tuned_allocator else ""
        return f"{self.tool}, batch {self.batch} x {16 // self.batch}{allocator}"


def measure(setting: Setting, model: str, data: Path, peers: Path) -> dict[str, Any] | None:
    print(f"{data.name}: {setting}", file=sys.stderr)
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch, "result.json")
        command = [str(python_for(setting.tool, peers)), str(HERE / "job.py"), setting.tool]
        command += [model, str(data.resolve()), str(result), f"--batch={setting.batch}"]
        command += ["--tune-allocator"] * setting.tuned_allocator
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        run = subprocess.run(command, cwd=scratch, env=environment, capture_output=True, text=True)
        if run.returncode:
            print(f"failed with status {run.returncode}:\n{run.stderr[-2000:]}", file=sys.stderr)
            return None
        return json.loads(result.read_text())


def product_rate() -> float:
    """This machine's best for a large fp32 matrix product, in operations a second."""
    x = torch.randn(2048, 2048)
    return 2 * len(x) ** 3 / min(timeit.repeat(lambda: x @ x, number=3, repeat=10)) * 3


def operations(model: str, data: Path, ours: dict[str, Any]) -> float:
    """Of the products that the job needs. Padding, shared tokens and masked scores are none."""
    tokenizer, config = AutoTokenizer.from_pretrained(model), AutoConfig.from_pretrained(model)
    chats = [json.loads(line)["messages"] for line in data.read_text("utf-8").split("\n") if line]
    rows = tokenizer.apply_chat_template(chats, return_dict=False)
    shared = len(os.path.commonprefix(rows))  # noqa: RUF071
    pairs = sum(len(row) ** 2 - shared**2 for row in rows) / 2
    head, inner = config.vocab_size * config.hidden_size, layer_weights(config)
    by_token = (4 * inner + 6 * ours["trainable"]) * ours["computed_tokens"]
    return by_token + 4 * head * ours["supervised_tokens"] + attention_operations(config, pairs)


def table(results: dict[Setting, dict[str, Any] | None], ours: dict[str, Any] | None) -> str:
    lines = ["| Run | Seconds | Times Sculler's | Peak GiB | Mean loss |", "|---|---|---|---|---|"]
    for setting, result in results.items():
        if result is None:
            lines.append(f"| {setting} | failed | | | |")
            continue
        ratio = f"{result['seconds'] / ours['seconds']:.2f}" if ours else ""
        loss = sum(result["losses"]) / len(result["losses"])
        cells = [f"{result['seconds']:.1f}", ratio, f"{result['peak_gib']:.2f}", f"{loss:.3f}"]
        lines.append(f"| {setting} | {' | '.join(cells)} |")
    return "\n".join(lines)


def compare(model: str, data: Path, options: argparse.Namespace, is_first: bool) -> bool:
    """Prints a workload's table, and returns whether every run ended well."""
    # One example at a time has no padding, and is each peer's fastest setting.
    ours, tuned = Setting("sculler", 4), [Setting(peer, 1) for peer in options.only]
    settings = [ours, *tuned, *[Setting("trl", 4)] * (options.padded and is_first)]
    rate, peers = product_rate(), options.peers.resolve()
    results = {setting: measure(setting, model, data, peers) for setting in settings}
    times = {peer.tool: result["seconds"] for peer in tuned if (result := results[peer])}
    if times and is_first:
        fastest = Setting(min(times, key=times.__getitem__), 1, tuned_allocator=True)
        results[fastest] = measure(fastest, model, data, peers)
    print(f"\n{data.name}\n\n{table(results, results[ours])}\n")
    if found := results[ours]:
        work = operations(model, data, found)
        share = work / found["seconds"] / rate
        print(f"{work / 1e12:.2f} TFLOP, at {share:.0%} of {rate / 1e9:.0f} GFLOP/s", flush=True)
    return None not in results.values()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="*", help="JSON Lines files of `messages`")
    parser.add_argument(
        "--larger", type=Path, help="such a file, for a random model of Qwen2.5-0.5B's shape"
    )
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a Llama or Qwen2 with a ChatML template, as ms-swift is told to expect",
    )
    parser.add_argument("--peers", type=Path, default=HERE / ".peers", help="their environments")
    parser.add_argument("--only", nargs="*", choices=PEERS, default=PEERS, help="these peers")
    parser.add_argument(
        "--padded", action="store_true", help="add TRL at batch 4, which needs 18 GiB"
    )
    options = parser.parse_args()
    files = [*options.data, *filter(None, [options.larger])]
    if not files or not all(file.is_file() for file in files):
        parser.error("give files that exist")
    model = options.model
    if not Path(model).is_dir():
        model = snapshot_download(model, allow_patterns=["*.json", "*.txt", "model*.safetensors"])
    model = str(Path(model).resolve())
    for tool in {*options.only, *["trl"] * options.padded}:
        python_for(tool, options.peers.resolve())

    ended = [compare(model, data, options, not n) for n, data in enumerate(options.data)]
    if options.larger:
        with tempfile.TemporaryDirectory() as folder:
            AutoModelForCausalLM.from_config(config_of("0.5B")).save_pretrained(folder)
            AutoTokenizer.from_pretrained(model).save_pretrained(folder)
            ended.append(compare(folder, options.larger, options, False))
    return int(not all(ended))


if __name__ == "__main__":
    sys.exit(main())
