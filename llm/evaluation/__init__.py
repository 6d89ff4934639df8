"""Scores a model: on benchmarks, by its loss on held-out data, and by the text it generates."""

from llm.evaluation.benchmarks.suite import evaluate
from llm.evaluation.report import Report

__all__ = ["Report", "evaluate"]
