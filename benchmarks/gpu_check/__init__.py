"""The modules of `benchmarks/gpu.py`. They use the server only through its CLI and HTTP API."""
