"""Keeps transformers and bitsandbytes from downloading kernels, which are code, from the hub."""

import importlib
import importlib.util
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn
from unittest.mock import patch

logger = logging.getLogger(__name__)

# transformers' own switch. It is on by default there, and off here.
SWITCH = "USE_HUB_KERNELS"
# What a model's config may name without anything being downloaded.
_BUILT_IN = {
    "_attn_implementation": (None, "eager", "sdpa"),
    "_experts_implementation": (None, "auto", "eager", "batched_mm", "grouped_mm"),
}
# The download functions that models and bitsandbytes call directly, whatever `use_kernels` says.
_DOWNLOADERS = {"kernels": "get_kernel", "transformers.integrations.hub_kernels": "get_kernel_hub"}


def are_allowed() -> bool:
    return os.environ.get(SWITCH, "").upper() in ("1", "ON", "TRUE", "YES")


def use_built_in_kernels(config: Any) -> None:
    """A config can name a hub kernel, or one that transformers replaces with a hub kernel."""
    if are_allowed():
        return
    for key, built_in in _BUILT_IN.items():
        if (named := getattr(config, key, None)) not in built_in:
            logger.info(
                f"The model's config asks for the kernel {named!r}, which may be downloaded code. "
                f"torch's own is used instead, with the same result. {SWITCH}=YES allows it."
            )
            setattr(config, key, None)
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            use_built_in_kernels(part)


@contextmanager
def refusing_downloads() -> Iterator[None]:
    """Makes hub kernels look missing, so that their callers use their own torch code.

    It has to cover the first import of bitsandbytes, which PEFT makes for any LoRA adapter.
    """
    with ExitStack() as stack:
        if not are_allowed() and importlib.util.find_spec("kernels"):
            for module, name in _DOWNLOADERS.items():
                owner = importlib.import_module(module)
                stack.enter_context(patch.object(owner, name, _refuse, create=True))
            # It would advise installing a kernel that we never use.
            noisy = logging.getLogger("bitsandbytes.backends.cpu.ops")
            stack.enter_context(patch.object(noisy, "disabled", True))
        yield


def _refuse(name: str, *_: Any, **__: Any) -> NoReturn:
    raise FileNotFoundError(f"{name} is not downloaded unless {SWITCH}=YES")
