"""The innermost operations of the fast path, in plain torch, in Triton and in C++."""
