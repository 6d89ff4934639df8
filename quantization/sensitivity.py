"""Measures how much KL divergence each matrix would add to a model, on each of several grids.

For small errors that is half the error's square under the Fisher information, which one backward
pass from the model's own samples gives. Like the driver, it holds one decoder layer at a time.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

from quantization.driver import LayerwiseDriver
from quantization.errors import require_finite
from quantization.grid import Grid
from quantization.hidden_states import HiddenStates
from quantization.input_sites import weight_matrix

# The rows of a matrix that are rounded to measure its error.
_SAMPLED_ROWS = 64
# For each row of tokens, the gradient of each thing that a layer hands to the next.
_Gradients = list[list[Tensor | None]]


@dataclass
class _Fisher:
    """The Fisher information's diagonal for a matrix, as the product of its two margins."""

    rows: Any = 0
    columns: Any = 0

    def add(self, x: Tensor, gradient: Tensor) -> None:
        """A linear layer's inputs, and the gradients of its outputs."""
        inputs, outputs = (each.float().flatten(0, -2).square() for each in (x, gradient))
        self.rows += inputs.sum(1) @ outputs
        self.columns += outputs.sum(1) @ inputs

    def costs(self, weight: Tensor, grids: Sequence[Grid]) -> Tensor:
        """The KL divergence on each grid, summed over the tokens."""
        if not torch.is_tensor(self.rows):  # an expert that no token reached
            return torch.zeros(len(grids))
        total = require_finite(self.rows.sum(), "The gradients are not finite. Remove fp16.")
        # Rows are sampled evenly by their share of the whole, so each sampled row counts the same.
        shares = (self.rows / total).cumsum(0)
        places = (torch.arange(_SAMPLED_ROWS, device=weight.device) + 0.5) / _SAMPLED_ROWS
        sample = weight[torch.searchsorted(shares, places).clamp_(max=len(weight) - 1)]
        equal = torch.ones_like(self.columns)
        errors = (grid.round(sample, equal).values() - sample for grid in grids)
        return torch.stack([error.square().mean(0) @ self.columns for error in errors]).cpu() / 2


class Sensitivity:
    """`choices` has the grids to measure for each matrix, by its name in the model."""

    def __init__(self, driver: LayerwiseDriver, choices: Mapping[str, Sequence[Grid]]) -> None:
        self.driver, self.model, self.choices = driver, driver.model, choices
        self.names = {module: name for name, module in self.model.named_modules()}
        self._costs: dict[str, Tensor] = {}

    @torch.no_grad()
    def measure(self, rows: Sequence[Tensor]) -> dict[str, list[float]]:
        """Each matrix's KL divergence for one token, on each of its grids."""
        driver, layers = self.driver, self.driver.plan.layers
        with driver.holding(driver.read(None)):
            states = driver.hidden_states().start(rows)
        inputs = []
        for number, layer in enumerate(layers):
            inputs.append(states.fork(len(rows)))
            driver.load_layer(number)
            states.advance(layer)
            layer.to("meta")
        with (
            driver.holding(driver.read(None)),
            self._watching([self.model.get_output_embeddings()]),
        ):
            generator = torch.Generator().manual_seed(0)
            gradients = [self._through_head(states, row, generator) for row in range(len(rows))]
        for number in reversed(range(len(layers))):
            driver.load_layer(number)
            with self._watching(list(layers[number].modules())):
                gradients = self._through_layer(inputs.pop(), layers[number], gradients)
            layers[number].to("meta")
        if self.names[self.model.get_input_embeddings()] in self.choices:
            with driver.holding(driver.read(None)):
                self._measure_embedding(rows, gradients)
        tokens = sum(map(len, rows))
        return {name: (self._costs[name] / tokens).tolist() for name in self.choices}

    @torch.enable_grad()
    def _through_head(
        self, states: HiddenStates, row: int, generator: torch.Generator
    ) -> list[Tensor | None]:
        state = states.states[row] = _leaf(states.states[row])
        logits = states.logits(row).float()
        probabilities = require_finite(
            logits.detach().softmax(-1), "The model's logits are not finite. Remove fp16."
        )
        # Drawn on the host, so that every device gets the same samples.
        draws = torch.rand(len(logits), 1, generator=generator).to(logits.device)
        samples = (probabilities.cumsum_(-1) < draws).sum(-1).clamp_(max=logits.shape[1] - 1)
        return list(torch.autograd.grad(F.cross_entropy(logits, samples, reduction="sum"), state))

    @torch.enable_grad()
    def _through_layer(
        self, states: HiddenStates, layer: nn.Module, after: _Gradients
    ) -> _Gradients:
        before = []
        for row, gradients in enumerate(after):
            inputs = tree_map_only(Tensor, _leaf, (states.states[row], states.carried[row]))
            states.states[row], states.carried[row] = inputs
            # The head reads only the first of the last layer's outputs.
            outputs = zip(tree_leaves(states.run(layer, row)), gradients, strict=False)
            total: Any = sum((y * g.to(y.device)).sum() for y, g in outputs if g is not None)
            leaves = tree_leaves(inputs)
            torch.autograd.backward(
                total, inputs=[x for x in leaves if getattr(x, "requires_grad", False)]
            )
            before.append([getattr(x, "grad", None) for x in leaves])
        return before

    @contextmanager
    def _watching(self, modules: Sequence[nn.Module]) -> Iterator[None]:
        """Measures those of the modules that have choices, from the backward passes inside."""
        watched = {each: _Fisher() for each in modules if self.names[each] in self.choices}

        def watch(module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
            output.register_hook(partial(watched[module].add, args[0].detach()))

        with ExitStack() as hooks:
            for module in watched:
                hooks.enter_context(module.register_forward_hook(watch))
            yield
        for module, fisher in watched.items():
            self._add_costs(module, fisher)

    def _measure_embedding(self, rows: Sequence[Tensor], gradients: _Gradients) -> None:
        embedding = self.model.get_input_embeddings()
        squares = torch.cat([g[0] for g, *_ in gradients if g is not None]).square()
        by_token = torch.zeros(len(embedding.weight))
        by_token.index_add_(0, torch.cat(list(rows)), squares.sum(1))
        device = self.driver.device
        self._add_costs(embedding, _Fisher(by_token.to(device), squares.sum(0).to(device)))

    def _add_costs(self, module: nn.Module, fisher: _Fisher) -> None:
        name = self.names[module]
        self._costs[name] = fisher.costs(weight_matrix(module), self.choices[name])


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.is_floating_point())
