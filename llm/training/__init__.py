"""The trainer."""

from llm.training.trainer import SFTTrainer

__all__ = ["SFTTrainer"]
