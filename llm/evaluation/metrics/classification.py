"""Accuracy and macro F1 over labels, with a table for each class and a confusion matrix."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from llm.evaluation.metrics.text import comparable

# Stands for every answer that is not one of the labels.
NOT_A_LABEL = "(not a label)"


def classification_report(
    predictions: Sequence[str], references: Sequence[str], labels: Sequence[str] = ()
) -> dict[str, Any]:
    """Returns `macro_f1`, each class's scores, and the counts by reference and prediction.

    The classes are the references, and those of `labels` that the model chose. Any other answer
    is wrong, but is not a class: one stray sentence would otherwise add an F1 of 0 to the mean.
    """
    from sklearn.metrics import precision_recall_fscore_support

    names = {comparable(label): label.strip() for label in (*labels, *references)}
    expected = [names[comparable(reference)] for reference in references]
    predicted = [names.get(comparable(prediction), NOT_A_LABEL) for prediction in predictions]
    classes = sorted({*expected, *predicted} - {NOT_A_LABEL} | set(expected))
    numbers = {label: number for number, label in enumerate(classes)}
    precision, recall, f1, support = precision_recall_fscore_support(
        [numbers[label] for label in expected],
        [numbers.get(label, -1) for label in predicted],
        labels=list(numbers.values()),
        zero_division=0,
    )
    confusion: dict[str, dict[str, int]] = {}
    for (right, chosen), count in sorted(Counter(zip(expected, predicted, strict=True)).items()):
        confusion.setdefault(right, {})[chosen] = count
    return {
        "macro_f1": float(f1.mean()),
        "classes": {
            label: {
                "precision": float(precision[number]),
                "recall": float(recall[number]),
                "f1": float(f1[number]),
                "support": int(support[number]),
            }
            for label, number in numbers.items()
        },
        "confusion": confusion,
    }
