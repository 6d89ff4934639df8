"""Loads models and adapters, and runs them on the fast path."""

from llm.modeling.loading.builder import load_model, load_tokenizer

__all__ = ["load_model", "load_tokenizer"]
