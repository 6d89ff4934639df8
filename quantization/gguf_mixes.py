"""The type that llama.cpp's own quantizer gives each tensor of a file, such as one in Q4_K_M."""

from dataclasses import dataclass
from typing import Any

from quantization.gguf_grids import GGUF_GRIDS, SUPER_BLOCK, GgufGrid

# What a type with blocks of 256 becomes in a layer whose width 256 does not divide.
_FALLBACKS = {"IQ4_XS": "IQ4_NL", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
# The depth of the 70B models, whose small value projections always get 5 bits or more.
_LAYERS_OF_70B = 80


@dataclass(frozen=True)
class GgufMix:
    # A tensor type, or one of the mixes Q4_K_M and Q5_K_M.
    name: str
    config: Any
    is_calibrated: bool

    @property
    def main(self) -> GgufGrid:
        """The type of most layers, and of an embedding that is not tied to the head."""
        return GGUF_GRIDS[self.name.removesuffix("_M")]

    @property
    def head(self) -> GgufGrid:
        return GGUF_GRIDS["Q8_0" if self.name == "Q8_0" else "Q6_K"]

    def layer(self, number: int, name: str) -> GgufGrid:
        """The type of a linear layer, from its decoder layer's number and its name."""
        config, count = self.config, self.config.num_hidden_layers
        is_values, is_down = name.endswith("v_proj"), name.endswith("down_proj")
        queries_per_key = config.num_attention_heads // config.num_key_value_heads
        eighth = count // 8
        if self.name.endswith("_M") and (is_values or is_down):
            if not eighth <= number < 7 * count // 8 or (number - eighth) % 3 == 2:
                return GGUF_GRIDS["Q6_K"]
            if is_values and count == _LAYERS_OF_70B and queries_per_key > 1:
                return GGUF_GRIDS["Q5_K"]
        if self.name.startswith("IQ4"):
            is_early_down = is_down and number < eighth and not self.is_calibrated
            if is_early_down or (is_values and queries_per_key >= 4):
                return GGUF_GRIDS["Q5_K"]
        return self.main


def fitted(grid: GgufGrid, width: int) -> GgufGrid:
    """The type itself, or what llama.cpp falls back to at this width."""
    return GGUF_GRIDS[_FALLBACKS.get(grid.name, grid.name)] if width % SUPER_BLOCK else grid


def mixable(width: int) -> list[GgufGrid]:
    """The types that mixed precision chooses from, for a layer of this width."""
    if width % SUPER_BLOCK:
        return [GGUF_GRIDS[name] for name in ("IQ4_NL", "Q5_0", "Q5_1", "Q8_0")]
    return [GGUF_GRIDS[name] for name in ("IQ4_XS", "Q4_K", "Q5_K", "Q6_K", "Q8_0")]
