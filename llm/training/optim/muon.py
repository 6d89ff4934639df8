"""Muon for a model's hidden matrices, with AdamW for all its other weights."""

from typing import Any

import torch

# The settings of a parameter group that Muon updates.
MUON_GROUP = {"use_muon": True, "momentum": 0.95, "nesterov": True, "ns_steps": 5}


class MuonWithAdamW(torch.optim.AdamW):
    """torch's Muon updates the groups that have `use_muon`, and its AdamW the others.

    Muon's updates are scaled to the size of AdamW's, so that one learning rate suits both.
    """

    def step(self) -> None:  # type: ignore[override]
        groups = self.param_groups
        self.param_groups = [group for group in groups if not group.get("use_muon")]
        try:
            super().step()
        finally:
            self.param_groups = groups
        for group in groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if group.get("use_muon") and weights:
                self._muon(weights, group).step()

    def _muon(self, weights: list[torch.Tensor], group: dict[str, Any]) -> torch.optim.Optimizer:
        names = ("lr", "weight_decay", "momentum", "nesterov", "ns_steps")
        settings = {name: group[name] for name in names}
        muon = torch.optim.Muon(weights, **settings, adjust_lr_fn="match_rms_adamw")
        muon.state = self.state
        return muon

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Skips AdamW's migration of old states, which expects a step count for every weight."""
        torch.optim.Optimizer.__setstate__(self, state)
