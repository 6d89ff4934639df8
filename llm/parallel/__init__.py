"""Distributed training: launching processes, and data, tensor and pipeline parallelism."""
