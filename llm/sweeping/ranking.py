"""Whether the variants' scores were taken alike, so that one of them can be the best."""

import json
from collections.abc import Mapping
from typing import Any

from llm.arguments.preference import LOSS_FIELDS

# The split that each of a run's own scores is taken on, by the start of its name.
SCORED_SPLITS = {"train": "train", "eval": "dev"}


def measured_on(metric: str, record: Mapping[str, Any]) -> str:
    """The tokens of a loss, or the protocol of a benchmark."""
    kind = metric.partition("_")[0]
    if kind in SCORED_SPLITS:
        fingerprint = record["data"][SCORED_SPLITS[kind]]["fingerprint"]
        return split_measure(metric, fingerprint, record["arguments"])
    # Each model is asked the same questions in its own template.
    return json.dumps(record["tasks"][kind]["protocol"] | {"chat_template": None}, sort_keys=True)


def split_measure(metric: str, fingerprint: str, arguments: Mapping[str, Any]) -> str:
    """A split's tokens and, unless the score is an accuracy, the keys that set the loss's scale."""
    stage = arguments.get("stage") or "sft"
    keys = [*LOSS_FIELDS.get(stage, ()), *(["token_weighting"] if metric == "train_loss" else [])]
    is_accuracy = metric.endswith(("accuracy", "accuracies"))
    return json.dumps([fingerprint, is_accuracy or [stage, *map(arguments.get, keys)]])


def ranking_fault(metric: str, measures: Mapping[str, str]) -> str | None:
    """`measures` has what each variant is measured on."""
    first = next(iter(measures), "")
    other = next((name for name, measure in measures.items() if measure != measures[first]), None)
    return other and (
        f"quant_best = {metric!r} cannot rank {first} against {other}, since they are scored on "
        "different tokens or questions, or by different losses. Give them the same data, template, "
        "lengths and loss; or rank by an accuracy; or remove quant_best, to export every run."
    )
