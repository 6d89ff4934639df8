"""A pytest plugin that gives a CPU build of torch a `cuda:0`, whose tensors live in host memory.

    python -m pytest -p tests.support.simulated_gpu --card h100 tests/gpu/test_commands.py

The CUDA branches then run with real values, and mixing devices raises as it does on a card. There
are no streams, memory figures or NCCL. Triton's kernels run in its interpreter.
"""

import ctypes
import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

# Each card's compute capability and memory.
CARDS = {"h100": ((9, 0), 80 * 2**30), "t4": ((7, 5), 16 * 2**30)}


TORCH = Path(importlib.util.find_spec("torch").origin).parent


def _lacking():
    if sys.platform != "linux" or not shutil.which("g++"):
        return "Linux and g++"
    return "torch's CPU build" if any(TORCH.glob("lib/libtorch_cuda*")) else None


def _build():
    source = Path(__file__).with_name("shim.cpp")
    version = f"{TORCH} {importlib.metadata.version('torch')}"
    key = hashlib.sha256(source.read_bytes() + version.encode()).hexdigest()[:16]
    built = Path(tempfile.gettempdir(), f"sculler-simulated-gpu-{key}.so")
    if not built.exists():
        partial = built.with_suffix(f".{os.getpid()}")
        compiler = ["g++", "-std=c++20", "-O0", "-w", "-shared", "-fPIC", f"-I{TORCH}/include"]
        libraries = [f"-L{TORCH}/lib", f"-Wl,-rpath,{TORCH}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run([*compiler, source, "-o", partial, *libraries], check=True)
        partial.replace(built)
    return built


# Both must come before torch and Triton are imported, since each decides only once.
shim = None if _lacking() else ctypes.CDLL(_build())
os.environ["TRITON_INTERPRET"] = "1"


def pytest_addoption(parser):
    parser.addoption("--card", choices=CARDS, default="h100", help="the card to simulate")


@pytest.fixture(autouse=True)
def _without_triton_in_long_tests(request, monkeypatch):
    if request.node.get_closest_marker("many_steps") and not request.config.getoption("thorough"):
        from llm.modeling.ops.portable import TorchOps
        from llm.modeling.ops.selection import triton_ops

        monkeypatch.setattr("llm.modeling.ops.cuda.TritonOps", TorchOps)
        monkeypatch.setattr("llm.modeling.ops.selection.triton_ops", triton_ops.__wrapped__)


def pytest_configure(config):
    if shim is None:  # that is no fault of the code, but CI must not pass without these tests
        status = 1 if os.environ.get("CI") else 0
        pytest.exit(f"The simulated GPU needs {_lacking()}, so its tests did not run.", status)
    from tests.support.simulated_gpu.device import enable

    enable(shim, *CARDS[config.getoption("card")])
