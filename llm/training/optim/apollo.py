"""The APOLLO optimizer of the `apollo_torch` package, with a state that can be saved."""

from typing import Any

from apollo_torch import APOLLOAdamW

# The settings of a parameter group that APOLLO updates. They are transformers' defaults.
APOLLO_GROUP = {"rank": 128, "update_proj_gap": 200, "scale": 1.0, "scale_type": "channel"}
APOLLO_GROUP |= {"proj": "random", "proj_type": "std"}


class Apollo(APOLLOAdamW):
    """Its state holds projector objects, and a checkpoint holds only tensors and plain values."""

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, no_deprecation_warning=True)

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        for number, state in saved["state"].items():
            if projector := state.get("projector"):
                plain = {"seed": projector.seed, "matrix": projector.ortho_matrix}
                saved["state"][number] = state | {"projector": plain}
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        weights = [(group, weight) for group in self.param_groups for weight in group["params"]]
        for number, (group, weight) in enumerate(weights):
            saved, state = state_dict["state"].get(number, {}), self.state[weight]
            if "projector" in saved:
                # torch has rounded every tensor to the weight's dtype, and these two are fp32.
                state["scaled_grad"] = saved["scaled_grad"].to(weight.device)
                state["projector"] = projector = self._initialize_projector(group, state)
                projector.seed = saved["projector"]["seed"]
                projector.ortho_matrix = saved["projector"]["matrix"].to(weight.device)
