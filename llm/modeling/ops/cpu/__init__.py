"""Kernels in C++ for x86 CPUs. They are compiled on first use, and cached."""
