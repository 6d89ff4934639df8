"""The calibration examples at one decoder layer, and how their inputs are observed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from quantization.errors import require_finite
from quantization.hidden_states import HiddenStates
from quantization.input_sites import InputSite


@dataclass
class Calibration:
    layer: nn.Module
    states: HiddenStates
    batch_size: int
    # Gives a linear layer's name in the file, from its name inside this decoder layer.
    label: Callable[[str], str]

    def rows(self, batches: int) -> range:
        return range(min(batches * self.batch_size, len(self.states.rows)))

    def observe(self, observers: dict[InputSite, Any], batches: int) -> None:
        """Gives each observer its site's inputs, and tells it where a batch ends."""
        for row in (rows := self.rows(batches)):
            found = self.states.inputs(self.layer, row, [site.entry for site in observers])
            for site, x in self.transformed(found, list(observers)):
                observers[site].add(x)
            if row % self.batch_size == self.batch_size - 1 or row == rows[-1]:
                for observer in observers.values():
                    observer.end_batch()

    def transformed(
        self, found: dict[nn.Module, Tensor], sites: Sequence[InputSite]
    ) -> Iterator[tuple[InputSite, Tensor]]:
        """Each site that was reached, with its input. An expert may get no token of a row."""
        return (
            (site, site.transformed(found[site.entry])) for site in sites if site.entry in found
        )

    def checked(self, site: InputSite, statistic: Tensor) -> Tensor:
        return require_finite(
            statistic,
            f"The inputs of {self.label(site.name)} are not finite. Remove fp16, which may "
            "overflow; if that fails too, the model is damaged.",
        )
