"""Reads and writes Megatron-LM checkpoints of Llama- and Qwen2-shaped models."""
