"""Convolutions, gated DeltaNet and Mamba-2 over flat batches.

A layer's state restarts at each example, and a child segment continues from its parent's state.
"""
