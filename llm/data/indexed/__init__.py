"""Corpora in Megatron's indexed format: their files, how they are made, and their samples."""
