"""Compiles the C++ kernels for this CPU, and calls them.

They include none of torch's headers, so compiling takes seconds, and one build serves every
version of torch and Python.
"""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import struct
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from llm.arguments.paths import cache_home
from llm.atomic import publish, staging
from llm.errors import ScullerError

_SOURCES = Path(__file__).parent
_OPTIONS = "-std=c++17 -O2 -shared -fPIC -fopenmp -fno-strict-aliasing -ffp-contract=fast"
AVX2 = "-mavx2 -mfma"
AVX512 = f"{AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl"
AVX512_BF16 = f"{AVX512} -mavx512bf16"

# `Matrix` in vectors.h: the address, the shape, the strides, and whether it is bf16.
_MATRIX = struct.Struct("6q")
_NO_MATRIX = bytes(_MATRIX.size)
# `Status` in vectors.h.
_DONE, _OUT_OF_MEMORY = 0, 1


def instruction_set() -> str | None:
    """The compiler's options for this CPU, or None if there are no kernels for it."""
    if platform.system() != "Linux":
        return None
    capability = torch.backends.cpu.get_cpu_capability()
    if capability == "AVX512":
        return AVX512_BF16 if torch.cpu._is_avx512_bf16_supported() else AVX512
    return AVX2 if capability == "AVX2" else None


class Library:
    """The kernels for one instruction set. Creating it compiles them, unless they are cached."""

    def __init__(self, instructions: str) -> None:
        options = f"{_OPTIONS} {instructions}"
        # Machines that share a home folder may differ in their CPU and their C library.
        digest = hashlib.sha256(repr((options, platform.libc_ver())).encode())
        for source in sorted([*_SOURCES.glob("*.h"), *_SOURCES.glob("*.cpp")]):
            digest.update(source.read_bytes())
        cached = cache_home() / "kernels" / f"{digest.hexdigest()[:32]}.so"
        try:
            self._functions = ctypes.CDLL(str(cached))
        except OSError:
            with tempfile.TemporaryDirectory() as folder:
                built = _compile(options, Path(folder, cached.name))
                # Without a cache that can be written, each run compiles.
                with suppress(ScullerError, OSError), staging(cached.parent) as staged:
                    (staged / cached.name).write_bytes(built.read_bytes())
                    publish(staged, cached.parent)
                self._functions = ctypes.CDLL(str(cached if cached.exists() else built))

    def call(self, name: str, matrices: Sequence[Tensor | None], *numbers: float) -> bool:
        """Runs a kernel on 2-D tensors, and returns False if it declines them.

        An `int` among the numbers may be an address.
        """
        described = [
            _NO_MATRIX
            if x is None
            else _MATRIX.pack(x.data_ptr(), *x.shape, *x.stride(), x.dtype is torch.bfloat16)
            for x in matrices
        ]
        scalars = [ctypes.c_int64(n) if isinstance(n, int) else ctypes.c_float(n) for n in numbers]
        kernel = getattr(self._functions, name)
        status = kernel(b"".join(described), torch.get_num_threads(), *scalars)
        if status == _OUT_OF_MEMORY:
            raise MemoryError(f"The {name} kernel ran out of memory.")
        return status == _DONE


load_library = functools.cache(Library)


def _compile(options: str, target: Path) -> Path:
    compiler = shlex.split(os.environ.get("CXX") or "g++")
    command = [*compiler, *options.split(), str(_SOURCES / "kernels.cpp"), "-o", str(target)]
    try:
        run = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except FileNotFoundError:
        raise ScullerError(f"{compiler[0]} is not installed") from None
    if run.returncode:
        errors = [line for line in run.stderr.splitlines() if "error" in line]
        cause = errors[0].partition("error")[2].strip(": ") if errors else "no message"
        raise ScullerError(f"{compiler[0]} cannot compile them ({cause:.100})")
    return target
