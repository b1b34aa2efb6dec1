"""Benchmarks of Counterpoint against plain transformers and other inference engines."""
