"""Attention over flat batches, whose tokens are divided into segments."""
