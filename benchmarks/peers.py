"""The tools that we compare with, each in an environment of its own, and jobs in them."""

import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

# What our commands tell glibc, for a peer to have too.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**40)}
PEERS = {
    "trl": "trl==1.20.0",
    "ms-swift": "ms-swift==4.6.0",
    "lm-eval": "lm-eval[hf,api]==0.4.13",
    "llmcompressor": "llmcompressor==0.15.0",
    "auto-round": "auto-round==0.16.1",
    "gptqmodel": "gptqmodel==7.6.0 optimum==2.3.0 transformers==5.27.1 compressed-tensors==0.21.0",
}


def python_for(tool: str, peers: Path) -> Path:
    """A peer's interpreter. Its environment is built on first use, with the torch that we use."""
    if tool not in PEERS:
        return Path(sys.executable)
    folder = peers / tool
    python = folder / "bin/python"
    if not (folder / "ready").exists():
        print(f"Installing {PEERS[tool]} in {folder}", file=sys.stderr)
        torch = f"torch=={importlib.metadata.version('torch').partition('+')[0]}"
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        for packages in ([torch], [torch, "peft", *PEERS[tool].split()]):  # some build with torch
            subprocess.run([python, "-m", "pip", "install", "-q", *packages], check=True)
        (folder / "ready").touch()
    return python


def run_or_exit(name: str, command: Sequence[object], **options: Any) -> str:
    """All that the command prints. If it fails, the benchmark ends with the end of its errors."""
    run = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if run.returncode:
        sys.exit(f"{name} failed:\n{run.stderr[-3000:]}")
    return run.stdout + run.stderr


def run_on_cpu(
    tool: str, words: Sequence[object], peers: Path, tunes_allocator: bool
) -> dict[str, float]:
    """Runs a script for Sculler or TRL in an empty folder, and reads its `result.json`."""
    is_here = tool == "sculler" or importlib.util.find_spec(tool)
    python = sys.executable if is_here else python_for(tool, peers.resolve())
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_DATASETS_CACHE": folder}
        environment |= ALLOCATOR if tunes_allocator else {}
        run_or_exit(tool, [python, *words], cwd=folder, env=environment)
        return json.loads(Path(folder, "result.json").read_text())
