"""Sculler's quantization algorithms. None of it is public yet."""
