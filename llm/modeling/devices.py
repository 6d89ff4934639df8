"""Finds the device to run on, and measures it."""

import importlib.util
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch

from llm.arguments.scheduler import current_task, local_device_index
from llm.errors import InputError, ScullerError

_ACCELERATORS = ("cuda", "npu", "xpu", "mps")
# Only torch's caching allocators raise OutOfMemoryError. The drivers, cuBLAS, cuDNN, Metal and each
# system's host allocator raise a RuntimeError in words of their own.
_OUT_OF_MEMORY = re.compile(
    r"out.of.((device|host).)?memory|(can't|cannot|could not) allocate memory|not enough memory"
    r"|_alloc(ation)?_failed|memoryallocation|bad_alloc|invalid buffer size",
    re.IGNORECASE,
)
_IN_TRAINING = (
    "Halve per_device_train_batch_size and double gradient_accumulation_steps, which gives the "
    "same result; or set recompute, bf16, lora, or a lower max_length or per_device_eval_batch_size"
)


def device_counts() -> dict[str, int]:
    """How many devices there are of each kind of accelerator that is present."""
    if importlib.util.find_spec("torch_npu"):
        importlib.import_module("torch_npu")  # this is what adds `torch.npu`
    modules = {kind: getattr(torch, kind) for kind in _ACCELERATORS if hasattr(torch, kind)}
    return {
        kind: module.device_count() for kind, module in modules.items() if module.is_available()
    }


def choose_device(choice: str) -> torch.device:
    counts = device_counts()
    kind, _, number = choice.replace("gpu", "cuda").partition(":")
    if kind == "auto":
        kind = next(iter(counts), "cpu")
    if kind == "cpu":
        return torch.device("cpu")
    if number and (current_task().local_count or 1) > 1:
        raise InputError(f"device = {choice!r} would put every process on one device. Use {kind}.")
    index = int(number or local_device_index(counts.get(kind, 0)))
    if index >= counts.get(kind, 0):
        present = ["cpu", *(f"{name}:{i}" for name, n in counts.items() for i in range(n))]
        raise InputError(
            f"device = {choice!r}: this machine has no {kind}:{index}. It has "
            f"{', '.join(present).replace('mps:0', 'mps')}. Choose one of them, or auto."
        )
    return torch.device(kind, index)


def avoid_cudnn_attention(device: torch.device) -> None:
    """cuDNN's attention builds a plan for each new length, and our lengths keep changing."""
    if device.type == "cuda":
        torch.backends.cuda.enable_cudnn_sdp(False)


def input_device(model: Any) -> torch.device:
    """Where a model takes its input, even if it is spread over several devices."""
    embedding = model.get_input_embeddings()
    hooks = (getattr(module, "_hf_hook", None) for module in embedding.modules())
    places = (getattr(hook, "execution_device", None) for hook in hooks)
    place = next((place for place in places if place is not None), None)
    return next(embedding.parameters()).device if place is None else torch.device(place)


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copies from the host. On CUDA that need not wait for the device; elsewhere it must."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def send_like(numbers: Any, like: torch.Tensor) -> torch.Tensor:
    """`like.new_tensor(numbers)`, which would make the host wait for the device."""
    return send(torch.tensor(numbers, dtype=like.dtype), like.device)


def total_memory(device: torch.device) -> int | None:
    if device.type in ("cpu", "mps"):
        return psutil.virtual_memory().total
    if device.type == "meta":
        return None
    return getattr(torch, device.type).get_device_properties(device).total_memory


def free_memory(device: torch.device) -> int:
    """The bytes that new tensors can take, those that torch has only reserved included."""
    if device.type in ("cpu", "mps"):
        return psutil.virtual_memory().available
    backend = getattr(torch, device.type)
    reserved = backend.memory_reserved(device) - backend.memory_allocated(device)
    return backend.mem_get_info(device)[0] + reserved


def peak_memory(device: torch.device) -> int:
    """The most bytes held so far: by tensors on an accelerator, by the process on a CPU."""
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    if device.type != "cpu":
        return getattr(torch, device.type).max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


@contextmanager
def explaining_memory_errors(way_out: str = _IN_TRAINING) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise ScullerError(f"The device ran out of memory. {way_out}.") from None


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(str(error)):
        return True
    return error.__cause__ is not None and is_out_of_memory(error.__cause__)  # a pipeline wraps it


def drop_failed_backward() -> None:
    """Frees the graph of a backward pass that raised an error on the CPU.

    Its remaining nodes stay in autograd's queue, where the newest node goes first. So only a pass
    over a node that counts as older than them gets them out.
    """
    root: Any = torch.zeros((), requires_grad=True).clone()
    root.grad_fn._set_sequence_nr(0)
    root.backward()


def describe_hardware(device: torch.device) -> dict[str, Any]:
    on_host = device.type in ("cpu", "mps")
    name = _processor() if on_host else getattr(torch, device.type).get_device_name(device)
    return {
        "device": device.type,
        "device_name": name,
        "processor": _processor(),
        "cpu_cores": psutil.cpu_count(logical=False),
        "cpu_threads": psutil.cpu_count(),
        "torch_threads": torch.get_num_threads(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30, 1),
    }


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor() or platform.machine()
