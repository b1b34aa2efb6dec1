"""The GPU backend: Triton kernels and fused decoder layers, replayed from CUDA graphs."""
