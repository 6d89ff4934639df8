"""The tools that we compare with, each in an environment of its own."""

import importlib.metadata
import subprocess
import sys
from pathlib import Path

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
