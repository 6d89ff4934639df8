"""Loads configs, tokenizers, weights and saved adapters. `builder.py` is the entry point."""
