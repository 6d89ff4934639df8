"""Which dtypes a run computes and keeps its weights in, given what the device can do."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from llm.arguments import TrainingArguments
from llm.families import spec_of


@dataclass(frozen=True)
class Precision:
    """The dtypes of the computation, of trainable weights and of frozen weights.

    `fallback` is a warning, if the device cannot do what the arguments ask for.
    """

    compute: torch.dtype = torch.float32
    trainable: torch.dtype = torch.float32
    frozen: torch.dtype = torch.float32
    fallback: str | None = None
    # Whether fp16 stands in for bf16, whose range the model may need.
    replaces_bf16: bool = False

    def for_model(self, config: Any) -> "Precision":
        """fp32 instead, if this is fp16 in place of bf16 and the family is known to overflow it."""
        spec = spec_of(config)
        return INSTEAD_OF_OVERFLOW if self.replaces_bf16 and spec and spec.overflows_fp16 else self

    def autocast(self, device: torch.device) -> AbstractContextManager[object]:
        if self.compute == torch.float32:
            return nullcontext()
        return torch.autocast(device.type, self.compute)

    def cast(self, model: nn.Module) -> None:
        """Casts the trainable weights. Frozen ones may be upcast, but are never rounded."""
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data = weight.data.to(self.trainable)
            elif self.frozen == torch.float32 and weight.is_floating_point():
                weight.data = weight.data.float()


INSTEAD_OF_OVERFLOW = Precision(
    fallback="This device has no bf16, and the model overflows in fp16, so it runs in fp32."
)


def choose_precision(args: TrainingArguments, device: torch.device) -> Precision:
    if not (args.bf16 or args.fp16):
        return Precision()
    asked, fallback = "bf16" if args.bf16 else "fp16", None
    compute = torch.bfloat16 if args.bf16 and has_native_bf16(device) else torch.float16
    if compute == torch.float16 and device.type == "cpu":
        return Precision(fallback=f"This CPU has no fast {asked}, so the run computes in fp32.")
    if compute == torch.float16 and args.bf16:
        fallback = "This device has no bf16, so the run computes in fp16, with fp32 updates."
    return Precision(
        compute=compute,
        trainable=compute if args.pure_bf16 and not fallback else torch.float32,
        frozen=compute if args.fp16_opt_level == "O2" else torch.float32,
        fallback=fallback,
        replaces_bf16=bool(fallback),
    )


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cpu":
        # Without these instructions, bf16 products are several times slower than fp32 ones.
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    if device.type == "cuda":
        return bool(torch.version.hip) or torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type == "meta":  # a dry run's stand-in for an accelerator
        return True
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    return getattr(torch, device.type).is_bf16_supported()


def compute_dtype(tensor: torch.Tensor) -> torch.dtype:
    """The dtype that autocast would give a matrix product of this tensor."""
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else tensor.dtype


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
