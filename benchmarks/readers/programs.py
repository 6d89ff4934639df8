"""Installs each reader in a folder of its own on first use, and runs those that are Python."""

import json
import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from peers import python_for

HERE = Path(__file__).resolve().parent
VLLM = "vllm==0.35.0"
_TRANSFORMERS_4 = ("transformers==4.57.*", "huggingface_hub<1", "tokenizers==0.22.*")
# Ollama's runner crashes if it shares a folder with llama.cpp.
_CONDA = {"llama.cpp": "llama.cpp=*=cpu*", "ollama": "ollama=0.24.*=cpu*"}


@dataclass
class Programs:
    peers: Path

    def binaries(self, name: str) -> Path:
        if not (folder := self.peers / name / "bin").is_dir():
            _run(
                "micromamba", "create", "-y", "-p", folder.parent, "-c", "conda-forge", _CONDA[name]
            )
        return folder

    def vllm(self, folders: Sequence[Path]) -> dict[Path, str]:
        """For each folder, "ok" or the error."""
        home = self.peers / "vllm"
        python = home / "venv/bin/python"
        if not (home / "vllm_src").is_dir():
            _run(sys.executable, "-m", "venv", home / "venv")
            _run(python, "-m", "pip", "install", "-q", "-r", HERE / "vllm_requirements.txt")
            _run(python, "-m", "pip", "download", "-q", "--no-deps", "-d", home, VLLM)
            with zipfile.ZipFile(next(home.glob("vllm-*.whl"))) as wheel:
                wheel.extractall(home / "vllm_src")
        return _load(python, "vllm_loader.py", folders, home / "vllm_src")

    def transformers(self, folders: Sequence[Path]) -> dict[Path, str]:
        return _load(python_for("gptqmodel", self.peers), "transformers_loader.py", folders)

    def transformers_4(self, folders: Sequence[Path]) -> dict[Path, str]:
        if not (home := self.peers / "transformers4").is_dir():
            _run(
                sys.executable,
                "-m",
                "pip",
                "install",
                "-q",
                "--no-deps",
                "--target",
                home,
                *_TRANSFORMERS_4,
            )
        return _load(Path(sys.executable), "transformers_loader.py", folders, home)


def _load(
    python: Path, script: str, folders: Sequence[Path], path: Path | str = ""
) -> dict[Path, str]:
    with tempfile.TemporaryDirectory() as scratch:
        results = Path(scratch, "results.json")
        environment = os.environ | {
            "PYTHONPATH": str(path),
            "GPTQMODEL_CPU_WORKERS": "2",
            "HF_HUB_OFFLINE": "1",
        }
        command = [python, HERE / script, results, *folders]
        run = subprocess.run(command, cwd=scratch, env=environment, capture_output=True, text=True)
        if run.returncode:
            sys.exit(f"{script} failed:\n{run.stderr[-2000:]}")
        return {Path(folder): result for folder, result in json.loads(results.read_text()).items()}


def _run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)
