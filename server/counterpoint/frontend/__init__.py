"""Validation, tokenization and output state, shared by every entry point. It has no HTTP code."""
