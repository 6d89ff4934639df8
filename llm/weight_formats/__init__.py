"""How weights are laid out in files: safetensors shards, Megatron's layout and Qwen-1's."""
