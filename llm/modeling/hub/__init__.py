"""Downloads from the Hugging Face hub and AI Studio."""
