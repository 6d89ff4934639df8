"""Times one LoRA job in Sculler, TRL and ms-swift, on any JSON Lines file of `messages`.

Each peer gets its own environment, and each run its own process. Linux only. Run nothing else
meanwhile, and compare only figures from one run.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from peers import python_for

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


def table(results: dict[Setting, dict[str, Any] | None], ours: dict[str, Any] | None) -> str:
    lines = ["| Run | Seconds | Times Sculler's | Peak GiB | Mean loss |", "|---|---|---|---|---|"]
    for setting, result in results.items():
        if result is None:
            lines.append(f"| {setting} | failed | | | |")
            continue
        ratio = f"{result['seconds'] / ours['seconds']:.2f}" if ours else ""
        loss = sum(result["losses"]) / len(result["losses"])
        cells = [f"{result['seconds']:.1f}", ratio, f"{result['peak_gib']:.1f}", f"{loss:.3f}"]
        lines.append(f"| {setting} | {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a JSON Lines file of `messages`")
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a Llama-type model with a ChatML template, as ms-swift is told to expect",
    )
    parser.add_argument("--peers", type=Path, default=HERE / ".peers", help="their environments")
    parser.add_argument("--only", nargs="*", choices=PEERS, default=PEERS, help="these peers")
    parser.add_argument(
        "--tuned-only", action="store_true", help="skip TRL at batch 4, which needs the most memory"
    )
    parser.add_argument("--json", type=Path, help="also write every measurement here")
    options = parser.parse_args()
    if not options.data.is_file():
        parser.error(f"there is no file {options.data}")
    model = options.model
    if not Path(model).is_dir():
        model = snapshot_download(model, allow_patterns=["*.json", "*.txt", "model*.safetensors"])
    model, peers = str(Path(model).resolve()), options.peers.resolve()

    # One example at a time has no padding, and is each peer's fastest setting.
    ours, tuned = Setting("sculler", 4), [Setting(peer, 1) for peer in options.only]
    settings = [ours, *tuned]
    if "trl" in options.only and not options.tuned_only:
        settings.append(Setting("trl", 4))
    for setting in settings:
        python_for(setting.tool, peers)
    results = {setting: measure(setting, model, options.data, peers) for setting in settings}
    if times := {peer.tool: result["seconds"] for peer in tuned if (result := results[peer])}:
        fastest = Setting(min(times, key=times.__getitem__), 1, tuned_allocator=True)
        results[fastest] = measure(fastest, model, options.data, peers)

    print(table(results, results[ours]))
    if options.json:
        named = {str(setting): result for setting, result in results.items()}
        options.json.write_text(json.dumps(named, indent=2))
    return int(None in results.values())


if __name__ == "__main__":
    sys.exit(main())
