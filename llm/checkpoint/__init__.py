"""Atomic saves, the output folder, and model weights on disk."""
