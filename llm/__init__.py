"""Sculler: train, quantize and serve language models, each from one config file."""

__version__ = "0.1.0"
