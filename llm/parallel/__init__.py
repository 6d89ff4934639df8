"""Runs on many processes, on torch.distributed: their launch, their mesh, and each one's share."""
