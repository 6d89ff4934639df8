"""Compares the fast path with the model's own code on two short rows, before a run uses it."""

import dataclasses
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from llm.checks import CheckResult
from llm.data.batching.batches import Batch
from llm.errors import ScullerError, first_line
from llm.families.table import UNLISTED
from llm.modeling.devices import is_out_of_memory
from llm.modeling.eligibility import expected_windows
from llm.modeling.lm_head import summed_loss
from llm.modeling.runner import Runner
from llm.modeling.structure import max_positions, output_head

NAME = "fast_path"
# By compute dtype, the relative errors allowed in the loss, in the median token's hidden state, and
# in its gradient. The 16-bit limits allow for rounding that sends some tokens to other experts.
TOLERANCES = {
    torch.float32: (1e-4, 1e-3, 1e-3),
    torch.float16: (5e-3, 0.05, 0.2),
    torch.bfloat16: (2e-2, 0.2, 0.5),
}
# The lengths of an unrelated example, of the rows' common prefix, and of the rest of each row.
_UNRELATED, _PREFIX, _RESTS = 3, 8, (5, 7)
_LONGEST = _PREFIX + max(_RESTS)
# Is added to one token's logit on both paths. Small logits would hide a soft cap or a scale.
_LARGE_LOGIT = 40.0


class _Outcome(NamedTuple):
    loss: Tensor
    # [targets, hidden size]: the input of the output head.
    hidden: Tensor
    # [tokens, embedding size]: the loss's gradient at the input embeddings.
    gradient: Tensor


def check_fast_path(runner: Runner) -> CheckResult:
    """Changes no weight, gradient or random state. Under FSDP, all ranks must call it."""
    if runner.family is None:
        return CheckResult(NAME, "skipped", "the model runs its stock code")
    # Without a comparison, only a family that the tests cover stays on the fast path.
    unchecked: Any = "failed" if runner.family is UNLISTED else "skipped"
    if (max_positions(runner.config) or np.inf) < runner.prefix + _LONGEST:
        return CheckResult(NAME, unchecked, "the model's context is too short for the check")
    stock = Runner(runner.model, runner.precision, False, recompute=True, device=runner.device)
    stock.with_gathered_weights = runner.with_gathered_weights
    padded, batch, places = _batches(runner)
    windows: list[int | None] = []
    with _undisturbed(runner):
        expected = _attempt(stock, padded, [])
        if isinstance(expected, str):
            return CheckResult(NAME, unchecked, f"the model's own code fails ({expected})")
        if not all(each.isfinite().all() for each in expected):
            return CheckResult(NAME, unchecked, "the model's own result is not finite")
        found = _attempt(runner, batch, windows)
    if isinstance(found, str):
        return CheckResult(NAME, "failed", f"it cannot run ({found})")
    if runner.family is UNLISTED and windows != expected_windows(runner.config):
        return CheckResult(NAME, "failed", "its attention calls do not match its config's layers")
    if runner.flat and found.gradient[:_UNRELATED].any():
        return CheckResult(NAME, "failed", "one example affects the next in a flat batch")
    # A token that both rows share gets the sum of their gradients.
    is_real = padded.use_counts.flatten() > 0
    summed = torch.zeros_like(found.gradient).index_add_(0, places, expected.gradient[is_real])
    return _compare(runner, found, expected._replace(gradient=summed))


def _compare(runner: Runner, found: _Outcome, expected: _Outcome) -> CheckResult:
    dtype = runner.precision.compute
    if dtype == torch.float32 and runner.device.type == "cuda":
        dtype = torch.float16  # TF32 has the same precision
    errors = {
        "loss": abs(float(found.loss / expected.loss) - 1),
        "hidden_state": _median_error(found.hidden, expected.hidden),
        "gradient": _median_error(found.gradient, expected.gradient),
    }
    limits = dict(zip(errors, TOLERANCES[dtype], strict=True))
    measured = {f"{name}_error": error for name, error in errors.items()}
    measured |= {f"{name}_tolerance": limit for name, limit in limits.items()}
    for name, error in errors.items():
        if not error <= limits[name]:
            detail = (
                f"its {name.replace('_', ' ')} differs from the model's own by a relative error of "
                f"{error:.2g}, where {limits[name]:g} is allowed"
            )
            return CheckResult(NAME, "failed", detail, measured)
    return CheckResult(NAME, "passed", "", measured)


def _median_error(found: Tensor, expected: Tensor) -> float:
    """Of the rows' relative errors. Rows that should be zero have none, and are left out."""
    if not found.isfinite().all():
        return float("inf")
    sizes = expected.norm(dim=-1)
    errors = ((found - expected).norm(dim=-1) / sizes)[sizes > 0]
    return float(errors.median()) if len(errors) else 0.0


def _batches(runner: Runner) -> tuple[Batch, Batch, Tensor]:
    """The two rows padded, then as the fast path takes them, and their tokens' indices there."""
    size = runner.config.vocab_size
    # Special tokens usually lie at either end of a vocabulary.
    tokens = np.random.default_rng(0).integers(size // 8, size // 4 + 1, 64)
    unrelated, prefix, *rests, _ = np.split(tokens, np.cumsum([_UNRELATED, _PREFIX, *_RESTS]))
    rows = [np.concatenate([prefix, rest]) for rest in rests]

    def with_targets(batch: Batch, indices: list[Any]) -> Batch:
        batch.logit_indices = torch.from_numpy(np.concatenate([each[:-1] for each in indices]))
        batch.targets = torch.from_numpy(np.concatenate([row[1:] for row in rows]))
        return batch

    batch, indices = Batch.from_rows(rows, False, runner.prefix)
    padded = with_targets(batch, indices)
    if runner.flat:
        positions = [np.arange(_UNRELATED), np.arange(_PREFIX)]
        positions += [_PREFIX + np.arange(length) for length in _RESTS]
        parts = [unrelated, prefix, *rests]
        batch, (_, shared, *own) = Batch.from_rows(parts, True, runner.prefix, positions=positions)
        indices = [np.concatenate([shared, each]) for each in own]
        segments = batch.layout.segments if batch.layout else []
        segments[2:] = [dataclasses.replace(each, ancestors=(1,)) for each in segments[2:]]
    return padded, with_targets(batch, indices), torch.from_numpy(np.concatenate(indices))


@contextmanager
def _undisturbed(runner: Runner) -> Iterator[None]:
    """Turns dropout off and gradients on. Afterwards, all is as it was."""
    device, checkpointing = runner.device, runner.recompute
    with ExitStack() as stack:
        for module in runner.model.modules():
            stack.callback(setattr, module, "training", module.training)
        if checkpointing:  # the reentrant kind cannot take the gradient of one tensor alone
            stack.callback(setattr, checkpointing, "reentrant", checkpointing.reentrant)
            checkpointing.reentrant = False
        devices = [] if device.type == "cpu" else [device]
        stack.enter_context(torch.random.fork_rng(devices, device_type=device.type))
        stack.enter_context(torch.enable_grad())
        runner.model.eval()
        yield


def _attempt(runner: Runner, batch: Batch, windows: list[int | None]) -> _Outcome | str:
    """The outcome, or the error that prevented it."""
    try:
        return _run(runner, batch.to(runner.device), windows)
    except Exception as error:  # a model that we have never seen can raise anything
        if is_out_of_memory(error):
            raise
        cause = first_line(error).removesuffix(". Set fast_path to false")
        return cause if isinstance(error, ScullerError) else f"{type(error).__name__}: {cause:.200}"


def _run(runner: Runner, batch: Batch, windows: list[int | None]) -> _Outcome:
    probes: list[Tensor] = []
    head_inputs: list[Tensor] = []

    def probe_embeddings(_: Any, __: Any, output: Tensor) -> Tensor:
        probes.append(torch.zeros_like(output, requires_grad=True))
        return output + probes[-1]

    def raise_a_logit(_: Any, inputs: tuple[Tensor], logits: Tensor) -> Tensor:
        head_inputs.append(inputs[0].detach().flatten(0, -2))
        return logits + F.pad(logits.new_full([1], _LARGE_LOGIT), (0, logits.shape[-1] - 1))

    def compute_loss() -> Tensor:
        with runner.precision.autocast(runner.device):
            features, _ = runner.forward(batch, windows=windows)
            if runner.gives_scores:
                return runner.head().logits(features).float().sum()
            if runner.gives_logits:
                return F.cross_entropy(features.float(), batch.targets, reduction="sum")
            head = dataclasses.replace(runner.head(), trained_weights=())
            return summed_loss(head, features, batch.targets, 1.0)

    with (
        runner.core.get_input_embeddings().register_forward_hook(probe_embeddings),
        output_head(runner.core).register_forward_hook(raise_a_logit),
        runner.active(),
    ):
        loss = runner.with_gathered_weights(compute_loss)
        forward_calls = len(windows)
        # No weight gets a gradient, so this needs less memory than any training step.
        (gradient,) = torch.autograd.grad(loss, probes[:1])
    del windows[forward_calls:]  # recomputed layers came by again
    hidden = torch.cat(head_inputs)
    if runner.gives_logits:  # the stock head reads every token
        hidden = hidden[batch.logit_indices]
    return _Outcome(*(x.detach().float().cpu() for x in (loss, hidden, gradient.flatten(0, -2))))
