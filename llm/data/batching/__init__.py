"""Groups examples into optimizer steps and micro-batches, and builds their tensors."""
