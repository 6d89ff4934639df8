"""Scores a model: on benchmarks, on held-out examples, and by the text that it generates."""

from llm.evaluation.benchmarks.suite import evaluate
from llm.evaluation.report import Report

__all__ = ["Report", "evaluate"]
