"""Checks that all ranks run the same job. One path may lead to other files on another node."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from llm.errors import InputError

# Nodes may differ in these. Where they name inputs, the inputs' content is compared instead.
_OWN_KEYS = {
    *("output_dir", "logging_dir", "data_cache", "hostfile", "nproc_per_node"),
    *("master_port", "device", "run_name", "run_group", "report_to", "disable_tqdm"),
    *("preprocessing_num_workers", "model_name_or_path", "tokenizer_name_or_path", "lora_path"),
    *("prefix_path", "dataset_name_or_path", "input_dir", "data_path", "hub_token"),
}
_MOST_NAMED = 3


def shared_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in arguments.items() if key not in _OWN_KEYS}


def check_same(facts_by_rank: Sequence[Mapping[str, Any]]) -> None:
    """Raises if a rank differs from most others. Only ranks that have a fact are compared in it."""
    differences: dict[int, list[str]] = {}
    for name in dict.fromkeys(name for facts in facts_by_rank for name in facts):
        values = {
            rank: json.dumps(facts[name], sort_keys=True, ensure_ascii=False)
            for rank, facts in enumerate(facts_by_rank)
            if name in facts
        }
        usual = Counter(values.values()).most_common(1)[0][0]
        witness = next(rank for rank, value in values.items() if value == usual)
        for rank, value in values.items():
            if value != usual:
                text = f"{name} is {value:.60}, but {usual:.60} on rank {witness}"
                differences.setdefault(rank, []).append(text)
    if not differences:
        return
    first, *others = sorted(differences)
    named, rest = differences[first][:_MOST_NAMED], differences[first][_MOST_NAMED:]
    more = f"; and {len(rest):,} more" if rest else ""
    also = f" So do ranks {', '.join(map(str, others)):.80}." if others else ""
    raise InputError(
        f"Rank {first} differs from the others: {'; '.join(named)}{more}.{also} Give every node "
        "the same arguments and the same files."
    )
