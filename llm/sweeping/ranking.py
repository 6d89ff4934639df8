"""Whether the variants' scores were taken alike, so that one of them can be the best."""

import json
from collections.abc import Mapping
from typing import Any

# The split that each of a run's own scores is taken on, by the start of its name.
SCORED_SPLITS = {"train": "train", "eval": "dev"}


def measured_on(metric: str, record: Mapping[str, Any]) -> str:
    """The tokens of a loss, or the protocol of a benchmark."""
    kind = metric.partition("_")[0]
    if kind in SCORED_SPLITS:
        return record["data"][SCORED_SPLITS[kind]]["fingerprint"]
    # Each model is asked the same questions in its own template.
    return json.dumps(record["tasks"][kind]["protocol"] | {"chat_template": None}, sort_keys=True)


def ranking_fault(metric: str, measures: Mapping[str, str]) -> str | None:
    """`measures` has what each variant is measured on."""
    first = next(iter(measures), "")
    other = next((name for name, measure in measures.items() if measure != measures[first]), None)
    return other and (
        f"quant_best = {metric!r} cannot rank {first} against {other}, since they are scored on "
        "different tokens or questions. Give them the same data, template and lengths; or rank by "
        "a benchmark's accuracy; or remove quant_best, to export every run."
    )
