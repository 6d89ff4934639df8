"""GPTQ, SmoothQuant, AWQ and fake quantization, and the statistics that they need."""
