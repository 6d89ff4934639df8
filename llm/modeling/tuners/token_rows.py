"""Finds tokens that a model cannot learn to write, and makes their rows trainable.

A base model's chat tokens often never occurred in its training. Their output rows are then near
copies of each other, so with a frozen head no change to the layers can make one the likeliest.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from peft import PeftModel
from peft.utils.other import set_additional_trainable_modules
from torch import Tensor, nn
from torch.nn import functional as F

from llm.modeling import structure
from llm.modeling.loading import deferred
from llm.modeling.loading.builder import origin_of

# A row this much like another gives nearly the same logit, whatever the layers below it learn.
# The cosine for SmolLM2's end of turn is 0.9999 in the base model, and 0.991 once it is trained.
_ALIKE = 0.999
_ROWS_AT_ONCE = 2**13


class TokenRows:
    """The rows of a model's embedding and output head, whether or not its weights are loaded."""

    def __init__(self, model: Any) -> None:
        self.model, self.core = model, structure.unwrap_peft(model)
        self.embedding, self.head = structure.embedding_and_head_names(self.core)
        self._read: dict[str, Tensor] = {}

    def frozen(self, tokens: Sequence[int]) -> list[int]:
        """Those of the tokens whose output row is not being trained."""
        head = self.core.get_submodule(self.head)
        if adapter := getattr(head, "token_adapter", None):
            return [token for token in tokens if token not in adapter.token_indices["default"]]
        return [] if any(weight.requires_grad for weight in head.parameters()) else list(tokens)

    @torch.no_grad()
    def untrained(self, tokens: Sequence[int]) -> list[int]:
        """Those of the tokens whose output row in the base is zero, or nearly another's copy."""
        weight = self._weight(self.head)
        tokens = [token for token in tokens if token < len(weight)]
        own = F.normalize(weight[tokens].float())
        parts = weight.split(_ROWS_AT_ONCE)
        alike = torch.stack([(F.normalize(p.float()) @ own.T > _ALIKE).sum(0) for p in parts])
        return [t for t, count in zip(tokens, alike.sum(0).tolist(), strict=True) if count != 1]

    def why_not_trainable(self) -> str | None:
        """Why this model's adapter cannot train single rows, with the way out."""
        if not isinstance(self.model, PeftModel):
            return None
        if self.model.peft_type not in ("LORA", "ADALORA"):
            return "This kind of adapter cannot train such rows. Use LoRA"
        if self._layer(self.head).bias is not None:
            return "PEFT cannot train single rows of a head with a bias. Set additional_target"
        return None

    def train(self, tokens: Sequence[int]) -> None:
        """An adapter trains only these rows. A model without one trains its entire output head."""
        if not isinstance(self.model, PeftModel):
            self._layer(self.head).requires_grad_(True)
            return
        ends = [self.head]
        if isinstance(embedding := self._layer(self.embedding), nn.Embedding):  # not adapted whole
            is_tied = embedding.weight is self._layer(self.head).weight
            ends = [self.embedding] if is_tied else [self.embedding, self.head]
        starts = {end: self._starting_rows(end, tokens) for end in ends}

        # PEFT cannot add to the rows that it holds, so the layers are wrapped anew.
        for end in (self.embedding, self.head):
            self.core.set_submodule(end, self._layer(end))
        config = self.model.active_peft_config
        config.trainable_token_indices = {end: list(rows) for end, rows in starts.items()}
        rows_only = copy.copy(config)
        rows_only.modules_to_save = rows_only.modules_to_tie = None
        with deferred.placeholder_weights(self.model):
            set_additional_trainable_modules(
                self.core, rows_only, self.core.config.to_dict(), "default"
            )
        for end, rows in starts.items():
            weight = self.core.get_submodule(end).token_adapter.trainable_tokens_delta["default"]
            weight.data = torch.stack([row.to(weight.device).float() for row in rows.values()])

    def _starting_rows(self, end: str, tokens: Sequence[int]) -> dict[int, Tensor]:
        held = {}
        if adapter := getattr(self.core.get_submodule(end), "token_adapter", None):
            values = adapter.trainable_tokens_delta["default"].detach()
            held = dict(zip(adapter.token_indices["default"], values, strict=True))
        return held | {token: self._weight(end)[token] for token in tokens if token not in held}

    def _layer(self, end: str) -> Any:
        """Without PEFT's wrapper for trained rows."""
        layer = self.core.get_submodule(end)
        return layer.token_adapter.base_layer if hasattr(layer, "token_adapter") else layer

    def _weight(self, end: str) -> Tensor:
        weight, weight_source = self._layer(end).weight, origin_of(self.model).weight_source
        if not (weight.is_meta and weight_source):
            return weight.detach()
        self._read = self._read or dict(weight_source(()))
        names = (f"{name}.weight" for name in (end, self.embedding, self.head))  # tied ones are one
        return next(self._read[name] for name in names if name in self._read)
