"""The `pretrain` command: a corpus, a model from scratch or from weights, and their trainer."""
