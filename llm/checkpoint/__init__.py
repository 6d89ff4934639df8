"""Checkpoints, model weights on disk, merging, converting and uploading."""
