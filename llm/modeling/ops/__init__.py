"""The innermost operations of the fast path, in plain torch and as Triton kernels."""
