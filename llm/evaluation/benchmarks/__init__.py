"""Benchmarks: MMLU, C-Eval, GSM8K, ARC, the user's multiple-choice questions, and perplexity."""
