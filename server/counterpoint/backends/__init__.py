"""Implementations of `CausalLM`: a torch reference, Numba kernels for CPUs, Triton for GPUs."""
