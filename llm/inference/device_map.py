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

# Of a device's memory. The rest is for activations and the keys of a batch.
_SHARE_FOR_WEIGHTS = 0.8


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
    return size > _SHARE_FOR_WEIGHTS * (total_memory(device) or 0)


def devices_of(model: Any) -> set[torch.device]:
    """Those that compute, without any place that weights are only fetched from."""
    places = getattr(unwrap_peft(model), "hf_device_map", {}).values()
    return {input_device(model), *(torch.device(each) for each in places if isinstance(each, int))}


def spread_model(model: Any, args: InferenceArgument, device: torch.device) -> list[str]:
    """Moves a model from the host to its devices. Returns any fallback."""
    core = unwrap_peft(model)
    if not (room := args.room):
        free = get_max_memory()
        room = {key: int(_SHARE_FOR_WEIGHTS * size) for key, size in free.items()}
        # The weights are on the host already, so what stays there needs no more.
        room = ({} if device.type == "cpu" else room) | {"cpu": total_memory(torch.device("cpu"))}
    whole = list(core._no_split_modules or ())
    if args.device_map != "sequential" and len(room.keys() - {"cpu"}) > 1:
        room = get_balanced_memory(core, room, whole, low_zero=args.device_map == "balanced_low_0")
    places = infer_auto_device_map(core, room, no_split_module_classes=whole)

    first = next((each for each in places.values() if each not in ("cpu", "disk")), str(device))
    # accelerate can offload only a part that has a name, and weights.
    if places.get("") in {"disk", "cpu"} - {device.type}:
        places = dict.fromkeys(dict(core.named_children()), places[""])
    weighted = {
        name.rsplit(".", n)[0] for name in core.state_dict() for n in range(name.count(".") + 1)
    }
    places = {
        name: each if name in weighted or not name else first for name, each in places.items()
    }

    spilled = {"disk", "cpu"} & set(places.values()) - {device.type}
    core.sculler_offload = tempfile.TemporaryDirectory() if "disk" in spilled else None
    folder = core.sculler_offload and core.sculler_offload.name
    # A layer comes whole, since DoRA and our fused operations read their children's weights.
    dispatch_model(
        core,
        places,
        first,
        offload_dir=folder,
        preload_module_classes=whole,
        force_hooks=bool(spilled),
    )
    if len(used := sorted({*map(str, places.values())})) > 1:
        logger.info(f"The model is spread over devices {', '.join(used)}.")
    if not spilled:
        return []
    return [
        f"The model does not fit its devices, so some layers are fetched from "
        f"{' and '.join(sorted(spilled))} in every pass, which is slow."
    ]
