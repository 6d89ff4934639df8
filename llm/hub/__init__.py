"""The Hugging Face hub and AI Studio. A run reads each repository at one pinned commit."""
