"""LLaMA-Factory 0.9.5's arguments: `keys` says what each means here, and `defaults` the rest."""
