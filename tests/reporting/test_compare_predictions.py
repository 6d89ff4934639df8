"""How two evaluations' rows are judged."""

import json

from llm.reporting.compare_predictions import PredictionComparison


def test_the_same_answer_is_not_fixed_by_another_first_metric(tmp_path):
    row = {"task": "custom", "prompt": "3+4?", "reference": "7", "prediction": "It is 7"}
    sides = {
        "a.jsonl": {"correct": False, "scores": {"exact_match": False, "numeric_match": True}},
        "b.jsonl": {"correct": True, "scores": {"numeric_match": True}},
    }
    for name, side in sides.items():
        (tmp_path / name).write_text(json.dumps(row | side))
    assert PredictionComparison(*(tmp_path / name for name in sides)).changed_rows() == []
