"""Fused kernels: faster forward functions for a model's modules, with the same results."""
