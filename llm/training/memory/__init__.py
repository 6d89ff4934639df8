"""Memory estimates, the check before the first step, and the size of micro-batches."""
