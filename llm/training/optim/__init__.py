"""The optimizer step: loss scaling, clipping, GaLore, and updates of bf16 weights."""
