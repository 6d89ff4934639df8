"""Quantization algorithms and file formats. This package imports nothing from `llm`.

`driver.py` is the entry point: it applies a `Recipe` to the layers that a `LayerPlan` lists.
Nothing here is public API yet.
"""
