"""The calibration examples at one decoder layer, and what goes wrong in observing them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from quantization.errors import QuantizationError
from quantization.hidden_states import HiddenStates
from quantization.input_groups import InputGroup


@dataclass
class Calibration:
    layer: nn.Module
    stream: HiddenStates
    batch_size: int
    # A layer's name in the file, from its name in this decoder layer.
    label: Callable[[str], str]

    def rows(self, batches: int) -> range:
        return range(min(batches * self.batch_size, len(self.stream.rows)))

    def inputs(self, row: int, sites: Sequence[InputGroup]) -> dict[nn.Module, Tensor]:
        return self.stream.inputs(self.layer, row, [site.entry for site in sites])

    def observe(self, observers: dict[InputGroup, Any], batches: int) -> None:
        """Gives each observer its site's inputs, and tells it where a batch ends."""
        for row in (rows := self.rows(batches)):
            for site, x in self.balanced(self.inputs(row, list(observers)), list(observers)):
                observers[site].add(x)
            if row % self.batch_size == self.batch_size - 1 or row == rows[-1]:
                for observer in observers.values():
                    observer.end_batch()

    def balanced(
        self, found: dict[nn.Module, Tensor], sites: Sequence[InputGroup]
    ) -> Iterator[tuple[InputGroup, Tensor]]:
        """An expert may get no token of a row."""
        return ((site, site.balanced(found[site.entry])) for site in sites if site.entry in found)

    def checked(self, site: InputGroup, statistic: Tensor) -> Tensor:
        if not statistic.isfinite().all():
            raise QuantizationError(
                f"The inputs of {self.label(site.name)} are not finite. Remove fp16, which may "
                "overflow; if that fails too, the model is damaged."
            )
        return statistic
