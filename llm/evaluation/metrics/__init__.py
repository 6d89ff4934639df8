"""Task metrics: each compares the model's answers with the references, as text."""
