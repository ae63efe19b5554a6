"""Benchmarks: whole decode steps, the attention kernel alone, and what the GPU kernels compile to."""
