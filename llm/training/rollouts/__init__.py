"""Training on replies that the model samples itself: GRPO, and on-policy distillation."""
