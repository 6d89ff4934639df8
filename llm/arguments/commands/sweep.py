"""The sweep command's arguments."""

import itertools
import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from llm.arguments.base import Arguments, option
from llm.arguments.parsing.credentials import TOKEN_KEY
from llm.arguments.parsing.parser import parsing, required
from llm.arguments.parsing.values import JsonObject

Keys = dict[str, Any]

# Runs and exports together.
MAX_RESULTS = 5000
STAGES = ("finetune", "merge", "quant", "eval")
_STAGE_OF = {
    "merge": "merge",
    "quant": "quant",
    "eval": "eval",
    "quant_variants": "quant",
    "quant_best": "quant",
}
_DEVICE = r"cpu|(cuda|gpu|npu|xpu):\d{1,4}"
_SET_BY_SWEEP = (
    "output_dir",
    "run_name",
    "run_group",
    "overwrite_output_dir",
    "dry_run",
    "hostfile",
)


@dataclass(kw_only=True)
class SweepArgument(Arguments):
    """Many runs from one file."""

    output_dir: str | None = option(None, "The folder for all runs and the report. Required.")
    run_group: str | None = option(
        None, "The group that the runs have in reports. If unset, the name of `output_dir`."
    )
    base_config: str | None = option(None, "A fine-tuning config file that every run starts from.")
    base: JsonObject | None = option(
        None, "Fine-tuning keys for every run. They override `base_config`."
    )
    variants: JsonObject | None = option(
        None, "Maps the name of each run to its own fine-tuning keys."
    )
    grid: JsonObject | None = option(
        None, "Maps keys to lists of values. Every variant runs with every combination."
    )
    stages: list[str] | None = option(
        None,
        "The commands to run for each variant. If unset, `finetune` and each command whose keys "
        "are given below.",
        STAGES,
    )
    merge: JsonObject | None = option(None, "The keys of `sculler merge`, for each adapter.")
    quant: JsonObject | None = option(
        None, "The keys of `sculler quant`. The model and the calibration data come from each run."
    )
    quant_variants: JsonObject | None = option(
        None, "Maps the name of each quantized export to its own keys."
    )
    quant_best: str | None = option(
        None,
        "Quantize only the run with the best value of this metric, such as `eval_loss` or "
        "`arc_acc`.",
    )
    eval: JsonObject | None = option(
        None, "The keys of `sculler eval`, for each run and each export."
    )
    devices: list[str] | None = option(
        None,
        "Run jobs in parallel on these devices, such as `cuda:0,cuda:1` or `cpu,cpu`. If unset, "
        "one job runs at a time.",
    )
    dry_run: bool = option(False, "Check every config and list the jobs, without running them.")

    def _resolve(self) -> Iterator[str]:
        given = {stage for name, stage in _STAGE_OF.items() if getattr(self, name) is not None}
        self.chain = set(self.stages or {"finetune", *given})
        for name in ("variants", "quant_variants"):
            if odd := [
                k for k, v in (getattr(self, name) or {}).items() if not isinstance(v, dict)
            ]:
                yield f"{name}: {odd[0]!r:.60} must have an object of keys, such as {{}}."
                return
        for key, values in (self.grid or {}).items():
            if not (isinstance(values, list) and values):
                yield f"grid: {key!r:.60} must have a list of values."
                return
            if TOKEN_KEY.search(key):
                yield "grid: a run is named by its values, so a token cannot be one. Use base."
        exports = len(self.quant_variants or [None]) if "quant" in self.chain else 0
        runs = len(self.variants or [None]) * math.prod(map(len, (self.grid or {}).values()))
        if runs * (1 + exports) > MAX_RESULTS:
            yield (
                f"The sweep has more than {MAX_RESULTS:,} runs and exports. Give grid fewer "
                "values, or split it into several sweeps."
            )
        named = [*(self.variants or {}).values(), *(self.quant_variants or {}).values()]
        for keys in (self.base, self.grid, self.merge, self.quant, self.eval, *named):
            for key in (key for key in keys or () if key in _SET_BY_SWEEP):
                yield f"{key} is set by the sweep itself. Remove it from the runs' keys."
        if self.quant_best and "finetune" not in self.chain:
            yield "quant_best chooses among tuned runs. Add the stage finetune, or remove it."
        devices = self.devices or []
        for device in (device for device in devices if not re.fullmatch(_DEVICE, device)):
            yield f"devices: {device!r:.40} must be cpu, or a kind and a number such as cuda:0."
        if len({device.partition(":")[0] for device in devices}) > 1:
            yield "devices must all be of one kind. Run a sweep for each."

    def runs(self) -> Iterator[tuple[str, Keys]]:
        """Each run's name and its keys, apart from those in `base_config`."""
        grid = self.grid or {}
        for name, keys in (self.variants or {"": {}}).items():
            for values in itertools.product(*grid.values()):
                point = dict(zip(grid, values, strict=True))
                labels = (f"{key}={as_word(value)}" for key, value in point.items())
                yield " ".join([name, *labels]).strip() or "base", (self.base or {}) | keys | point

    def exports(self) -> Iterator[tuple[str, Keys]]:
        for name, keys in (self.quant_variants or {"export": {}}).items():
            yield name, (self.quant or {}) | keys

    def unused(self) -> Iterator[tuple[str, str]]:
        for name, stage in _STAGE_OF.items():
            if getattr(self, name) is not None and stage not in self.chain:
                yield name, f"{stage} is not in stages"


def as_word(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def parse_sweep(argv: Sequence[str]) -> SweepArgument:
    with parsing([SweepArgument], argv) as ((args,), faults, rejected):
        faults += required(rejected, args, "output_dir")
    return args
