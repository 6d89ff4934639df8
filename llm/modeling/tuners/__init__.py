"""The tuning methods: LoRA and its variants, QLoRA, prefix tuning, freezing and LLaMA-Pro."""
