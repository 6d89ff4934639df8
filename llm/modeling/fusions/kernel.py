"""`Kernel`: the interface of a fused kernel. To add one, subclass it and add it to `KERNELS`."""

import inspect
import types
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor, nn

from llm.arguments import ModelArgument
from llm.families import ModelSpec
from llm.modeling.ops.portable import TorchOps

# For each module, the function that replaces its `forward` while the fast path is active.
Forwards = dict[nn.Module, Callable[..., Any]]


@dataclass
class Kernel(ABC):
    """Replaces the forward function of one kind of module, on one model. It patches no class."""

    # The model argument by which a user asks for it, if there is one.
    switch: ClassVar[str | None] = None

    spec: ModelSpec
    args: ModelArgument
    # The innermost operations, already chosen for the run's device and dtype.
    ops: TorchOps
    # An input and its output, computed before a module is called. `Runner.active` drops the rest.
    waiting: dict[nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict)

    @abstractmethod
    def handles(self, module: Any) -> bool:
        """Whether the module is of the kind that this kernel is for."""

    def why_not(self, module: Any) -> str | None:
        """Why a module of that kind must run its own code, or None if it can be fused."""
        return "a hook has replaced its forward function" if "forward" in vars(module) else None

    @abstractmethod
    def build(self, module: Any) -> Forwards:
        """The new forward functions, for the module itself or for its children."""

    def why_unfused(self, reasons: Mapping[Any, str | None]) -> str | None:
        """What to tell a user who set `switch`, given `why_not` of each handled module."""
        if not reasons:
            return "the model has no module that this kernel fits"
        return next(filter(None, reasons.values()), None)


def globals_used_by(module: nn.Module) -> set[str]:
    """The global names, and attribute names, in the code of the module's forward function."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return set(code.co_names) if code else set()


def forward_with_globals(module: nn.Module, replacements: Mapping[str, Any]) -> Callable[..., Any]:
    """The module's own forward function, but with other values for some of its globals.

    It gets a copy of its globals, so no other model is affected. Its decorators are left out: they
    only rename old keywords, or serve modules that accelerate has hooked.
    """
    stock = inspect.unwrap(type(module).forward)
    names = {**stock.__globals__, **replacements}
    own = types.FunctionType(stock.__code__, names, None, stock.__defaults__, stock.__closure__)
    own.__kwdefaults__ = stock.__kwdefaults__
    return types.MethodType(own, module)
