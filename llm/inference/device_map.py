"""Spreads a model's layers over several devices. accelerate then moves the activations."""

import logging
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from accelerate import dispatch_model, infer_auto_device_map
from accelerate.utils import get_balanced_memory, get_max_memory

from llm.arguments import InferenceArgument
from llm.errors import InputError
from llm.modeling.devices import device_counts, input_device, total_memory
from llm.modeling.structure import unwrap_peft

logger = logging.getLogger(__name__)

# The rest of a device's memory is for activations and the KV cache.
_MEMORY_SHARE_FOR_WEIGHTS = 0.8


def should_spread(args: InferenceArgument, device: torch.device, build: Callable[[], Any]) -> bool:
    """`build` gives the model's skeleton. A device that is named by its number is used alone."""
    count = device_counts().get(device.type, 0)
    if absent := [key for key in args.max_memory or () if key != "cpu" and int(key) >= count]:
        raise InputError(f"max_memory names device {absent[0]}, and there are {count}. Remove it.")
    if args.device_map or args.max_memory:
        return True
    if device.type in ("cpu", "mps") or ":" in args.device:
        return False
    size = sum(weight.nbytes for weight in build().parameters())
    return size > _MEMORY_SHARE_FOR_WEIGHTS * (total_memory(device) or 0)


def devices_of(model: Any) -> set[torch.device]:
    """The devices that compute, without the host or disk that weights are offloaded to."""
    device_map = getattr(unwrap_peft(model), "hf_device_map", {}).values()
    return {
        input_device(model),
        *(torch.device(each) for each in device_map if isinstance(each, int)),
    }


def spread_model(model: Any, args: InferenceArgument, device: torch.device) -> list[str]:
    """Moves a model from the host to its devices. Returns any fallback."""
    core = unwrap_peft(model)
    if not (max_memory := args.room):
        free = get_max_memory()
        max_memory = {key: int(_MEMORY_SHARE_FOR_WEIGHTS * size) for key, size in free.items()}
        # The weights are on the host already, so what stays there needs no more.
        max_memory = ({} if device.type == "cpu" else max_memory) | {
            "cpu": total_memory(torch.device("cpu"))
        }
    unsplittable = list(core._no_split_modules or ())
    if args.device_map != "sequential" and len(max_memory.keys() - {"cpu"}) > 1:
        max_memory = get_balanced_memory(
            core, max_memory, unsplittable, low_zero=args.device_map == "balanced_low_0"
        )
    device_map = infer_auto_device_map(core, max_memory, no_split_module_classes=unsplittable)

    first = next((each for each in device_map.values() if each not in ("cpu", "disk")), str(device))
    # accelerate can offload only a submodule that has weights, and not the whole model.
    if device_map.get("") in {"disk", "cpu"} - {device.type}:
        device_map = dict.fromkeys(dict(core.named_children()), device_map[""])
    with_weights = {
        name.rsplit(".", n)[0] for name in core.state_dict() for n in range(name.count(".") + 1)
    }
    device_map = {
        name: each if name in with_weights or not name else first
        for name, each in device_map.items()
    }

    offloaded = {"disk", "cpu"} & set(device_map.values()) - {device.type}
    core.sculler_offload = tempfile.TemporaryDirectory() if "disk" in offloaded else None
    folder = core.sculler_offload and core.sculler_offload.name
    # A layer loads all at once: DoRA and our fused operations read their children's weights.
    dispatch_model(
        core,
        device_map,
        first,
        offload_dir=folder,
        preload_module_classes=unsplittable,
        force_hooks=bool(offloaded),
    )
    if len(used := sorted({*map(str, device_map.values())})) > 1:
        logger.info(f"The model is spread over devices {', '.join(used)}.")
    if not offloaded:
        return []
    return [
        f"The model does not fit its devices, so some layers are fetched from "
        f"{' and '.join(sorted(offloaded))} in every pass, which is slow."
    ]
