"""Sculler: fine-tune language models from one JSON file."""

__version__ = "0.1.0"
