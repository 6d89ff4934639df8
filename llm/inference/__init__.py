"""Inference: loads a saved model, generates text with a KV cache, and scores continuations."""

from llm.inference.loading import load_pretrained
from llm.inference.predictor import Predictor
from llm.inference.requests import Reply

__all__ = ["Predictor", "Reply", "load_pretrained"]
