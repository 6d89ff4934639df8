"""The `quant` command: it plans, quantizes, scores and writes an export.

The algorithms are in the top-level `quantization` package. `formats.py` lists the file formats.
"""
