"""Compares each feature's latency with its roofline: `python -m benchmarks.feature_latency`."""
