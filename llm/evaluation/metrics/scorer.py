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
        self._comparable_labels = set(map(text.comparable, self.labels))
        self.functions = {m: UserMetric(m) for m in metrics if m not in METRIC_SCORES}
        self.validator = None
        if schema is not None and "json" in metrics:
            from jsonschema.validators import validator_for
            from referencing import Registry

            # With an empty registry, a `$ref` to a URL is never downloaded.
            self.validator = validator_for(schema)(schema, registry=Registry())

    def check_references(self, rows: Sequence[Sequence[str]]) -> None:
        """Refuses any row that no answer could match. Each row is (source, *references)."""
        faults = [
            printable(f"{source}: its answer {references[0]!r:.60} {self._problem(references[0])}.")
            for source, *references in rows
            if all(map(self._problem, references))
        ]
        if faults:
            count = f"\n{len(faults):,} of {len(rows):,} rows have such an answer."
            *first, last = faults[:5]
            raise InputError(*first, last + count)

    def score_row(self, row: TaskRow, prediction: str) -> dict[str, Any]:
        """Returns the row's `scores`, and whether it is `correct` by the first metric.

        Each built-in score is the best over the row's references. A user's function gets the
        first, since its best score may be the lowest.
        """
        scores: dict[str, float] = {}
        for metric in self.metrics:
            if metric == "json":
                scores |= self._json_scores(prediction, self._closest_json(row, prediction))
            elif metric in ROW_METRICS:
                scores[METRIC_SCORES[metric][0]] = max(
                    ROW_METRICS[metric](prediction, each) for each in row.references
                )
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
        is_exact = any(text.exact_match(prediction, each) for each in row.references)
        return {"scores": scores, "correct": is_exact}

    def summarize(
        self, rows: Sequence[TaskRow], predictions: Sequence[dict[str, Any]]
    ) -> dict[str, Any]:
        """Returns the overall `scores`, and the tables by class or field that the metrics have."""
        by_name: dict[str, list[float]] = {}
        for prediction in predictions:
            for name, value in prediction["scores"].items():
                by_name.setdefault(name, []).append(value)
        scores = {name: statistics.fmean(values) for name, values in by_name.items()}
        answers = [prediction["prediction"] for prediction in predictions]
        tables: dict[str, Any] = {}
        if "classification" in self.metrics:
            references = list(map(self._closest_label, rows, answers))
            tables |= classification_report(answers, references, self.labels)
            scores["macro_f1"] = tables.pop("macro_f1")
        if "json" in self.metrics:
            references = list(map(self._closest_json, rows, answers))
            parsed = (list(map(json_fields.parse, side)) for side in (answers, references))
            tables |= json_fields.field_report(*parsed)
            scores["field_f1"] = tables.pop("field_f1")
        return {"scores": scores, **tables}

    def _problem(self, reference: str) -> str | None:
        """Why no answer could match this reference."""
        if "json" in self.metrics and json_fields.parse(reference) is json_fields.INVALID:
            return "is not valid JSON. Fix it, or remove json from metrics"
        if "numeric" in self.metrics and text.final_number(reference) is None:
            return "has no number. Fix it, or remove numeric from metrics"
        if self.labels and text.comparable(reference) not in self._comparable_labels:
            return "is not one of the labels. Fix it, or add it to labels"
        return None

    def _closest_label(self, row: TaskRow, prediction: str) -> str:
        return max(
            row.references,
            key=lambda each: (text.exact_match(prediction, each), not self._problem(each)),
        )

    def _closest_json(self, row: TaskRow, prediction: str) -> str:
        if not row.other_references:
            return row.reference
        value = json_fields.parse(prediction)

        def closeness(reference: str) -> tuple[bool, bool, float]:
            expected = json_fields.parse(reference)
            f1 = json_fields.field_report([value], [expected])["field_f1"]
            return expected is not json_fields.INVALID, json_fields.is_same(value, expected), f1

        return max(row.references, key=closeness)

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
