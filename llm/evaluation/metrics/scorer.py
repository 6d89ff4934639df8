"""Applies the chosen metrics to a model's answers: row by row, and over all rows."""

import statistics
from collections.abc import Sequence
from typing import Any

from llm.arguments.metrics import METRIC_SCORES, VALID_SCHEMA, score_names
from llm.display import printable
from llm.errors import InputError
from llm.evaluation.metrics import json_fields, text
from llm.evaluation.metrics.classification import classification_report
from llm.evaluation.metrics.user_functions import UserMetric
from llm.evaluation.task_rows import TaskRow

ROW_METRICS = {
    "exact_match": text.exact_match,
    "token_f1": text.token_f1,
    "classification": text.exact_match,
    "numeric": text.numeric_match,
}
# A user's score may not take the name of one that is logged beside it.
_RESERVED = {
    *("loss", "ppl", "accuracy", "samples", "runtime", "tokens_per_second"),
    *("rouge1", "rouge2", "rougel", "bleu4", VALID_SCHEMA),
}


class Scorer:
    """Building one loads the user's functions, so that a mistake shows before any model loads."""

    def __init__(
        self,
        metrics: Sequence[str],
        labels: Sequence[str] | None = None,
        schema: dict[str, Any] | None = None,
    ) -> None:
        self.metrics, self.labels = list(metrics), labels or ()
        self.functions = {m: UserMetric(m) for m in metrics if m not in METRIC_SCORES}
        self.validator = None
        if schema is not None and "json" in metrics:
            from jsonschema.validators import validator_for
            from referencing import Registry

            # With an empty registry, a `$ref` to a URL is never downloaded.
            self.validator = validator_for(schema)(schema, registry=Registry())

    def check_references(self, rows: Sequence[tuple[str, str]]) -> None:
        """Refuses any reference that no answer could match. Each row is (source, reference)."""
        labels = set(map(text.comparable, self.labels))
        faults = []
        for source, reference in rows:
            if "json" in self.metrics and json_fields.parse(reference) is json_fields.INVALID:
                problem = "is not valid JSON. Fix it, or remove json from metrics"
            elif "numeric" in self.metrics and text.final_number(reference) is None:
                problem = "has no number. Fix it, or remove numeric from metrics"
            elif labels and text.comparable(reference) not in labels:
                problem = "is not one of the labels. Fix it, or add it to labels"
            else:
                continue
            faults.append(printable(f"{source}: its answer {reference!r:.60} {problem}."))
        if faults:
            count = f"\n{len(faults):,} of {len(rows):,} rows have such an answer."
            *first, last = faults[:5]
            raise InputError(*first, last + count)

    def score_row(self, row: TaskRow, prediction: str) -> dict[str, Any]:
        """Returns the row's `scores`, and whether it is `correct` by the first metric."""
        scores: dict[str, float] = {}
        for metric in self.metrics:
            if metric == "json":
                scores |= self._json_scores(prediction, row.reference)
            elif metric in ROW_METRICS:
                scores[METRIC_SCORES[metric][0]] = ROW_METRICS[metric](prediction, row.reference)
            else:
                texts = prediction.strip(), row.reference.strip()
                own = self.functions[metric](*texts, row.record, row.source)
                if taken := own.keys() & {*scores, *_RESERVED, *score_names(self.metrics)}:
                    raise InputError(
                        f"metrics: there already is a score named {min(taken)}. Give the score of "
                        f"{metric} another name."
                    )
                scores |= own
        first = next(iter(scores.values()), None)
        if isinstance(first, bool) or self.metrics[:1] == ["token_f1"]:
            return {"scores": scores, "correct": first == 1}
        # A user's number has no known best value.
        return {"scores": scores, "correct": text.exact_match(prediction, row.reference)}

    def summarize(self, predictions: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """Returns the overall `scores`, and the tables by class or field that the metrics have."""
        by_name: dict[str, list[float]] = {}
        for prediction in predictions:
            for name, value in prediction["scores"].items():
                by_name.setdefault(name, []).append(value)
        scores = {name: statistics.fmean(values) for name, values in by_name.items()}
        answers = [prediction["prediction"] for prediction in predictions]
        references = [prediction["reference"] for prediction in predictions]
        tables: dict[str, Any] = {}
        if "classification" in self.metrics:
            tables |= classification_report(answers, references, self.labels)
            scores["macro_f1"] = tables.pop("macro_f1")
        if "json" in self.metrics:
            parsed = (list(map(json_fields.parse, side)) for side in (answers, references))
            tables |= json_fields.field_report(*parsed)
            scores["field_f1"] = tables.pop("field_f1")
        return {"scores": scores, **tables}

    def _json_scores(self, prediction: str, reference: str) -> dict[str, float]:
        value = json_fields.parse(prediction)
        is_valid = value is not json_fields.INVALID
        scores: dict[str, float] = {
            "json_match": is_valid and json_fields.is_same(value, json_fields.parse(reference)),
            "valid_json": is_valid,
        }
        if self.validator:
            scores[VALID_SCHEMA] = is_valid and self.validator.is_valid(value)
        return scores
