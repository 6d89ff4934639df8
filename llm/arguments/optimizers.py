"""The values of `optim`, and the settings that each takes in `optim_args`."""

import importlib.util
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from llm.arguments.parsing import values
from llm.errors import InputError


class Optimizer(NamedTuple):
    # The package that it needs, if torch and transformers are not enough.
    package: str | None = None
    # The keys of its parameter groups that `optim_args` may set, with their types.
    settings: dict[str, Any] = {}  # noqa: RUF012
    # Whether it reads `adam_beta1` and `adam_beta2`.
    has_betas: bool = True


_BITSANDBYTES = (
    *("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "paged_adamw_32bit"),
    *("lion_8bit", "lion_32bit", "paged_lion_8bit", "paged_lion_32bit"),
    *("ademamix", "ademamix_8bit", "paged_ademamix_8bit", "paged_ademamix_32bit"),
)
OPTIMIZERS = {
    "adamw_torch": Optimizer(),
    "adamw_torch_fused": Optimizer(),
    "adafactor": Optimizer(has_betas=False),
    "sgd": Optimizer(settings={"momentum": float, "nesterov": bool}, has_betas=False),
    "rmsprop": Optimizer(settings={"alpha": float, "momentum": float}, has_betas=False),
    "adagrad": Optimizer(settings={"lr_decay": float}, has_betas=False),
    "muon": Optimizer(settings={"momentum": float, "nesterov": bool, "ns_steps": int}),
    "apollo_adamw": Optimizer(
        "apollo_torch",
        {"rank": int, "update_proj_gap": int, "scale": float}
        | {"scale_type": Literal["channel", "tensor"]},
    ),
    **dict.fromkeys(_BITSANDBYTES, Optimizer("bitsandbytes")),
}
# These update the hidden matrices in their own way, and the other weights as AdamW does.
MATRIX_OPTIMIZERS = ("muon", "apollo_adamw")


def read_optim_args(optim: str | None, text: str | None) -> dict[str, Any]:
    """Reads `name=value,name=value`, as transformers spells it."""
    kinds, settings = OPTIMIZERS[optim or "adamw_torch"].settings, {}
    for pair in filter(str.strip, (text or "").split(",")):
        name, _, value = (part.strip() for part in pair.partition("="))
        if name not in kinds:
            known = f"It has {', '.join(kinds)}" if kinds else "Remove the key"
            raise InputError(f"optim_args: {optim or 'AdamW'} has no {name!r:.40}. {known}.")
        try:
            settings[name] = values.convert(value, kinds[name])
        except ValueError:
            raise InputError(
                f"optim_args: {name} must be {values.describe(kinds[name])}."
            ) from None
        least = {int: 1, float: 0}.get(kinds[name])
        if least is not None and settings[name] < least:
            raise InputError(f"optim_args: {name} must be at least {least}.")
    return settings


def optimizer_faults(args: Any) -> Iterator[str]:
    """The rules that a TrainingArguments breaks with its choice of optimizer."""
    package = OPTIMIZERS[args.optim or "adamw_torch"].package
    if package and not importlib.util.find_spec(package):
        yield (
            f"optim = {args.optim} needs {package}, which is not installed. "
            f"Run `pip install {package}`."
        )
    if args.use_galore and args.optim in (*MATRIX_OPTIMIZERS, "adagrad"):
        yield f"use_galore cannot be combined with optim = {args.optim}. Remove one."
    try:
        settings = read_optim_args(args.optim, args.optim_args)
    except InputError as error:
        yield from error.faults
        return
    if settings.get("ns_steps", 1) >= 100:
        yield "optim_args: ns_steps must be below 100."
