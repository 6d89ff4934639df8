"""Weights as files hold them, and other tools' layouts: Megatron's and first-generation Qwen's."""
