"""Chat templates, and the encoders that turn a conversation into tokens and labels."""
