"""Speculative decoding: drafts tokens while that raises throughput. It never changes the text."""
