"""Compares decoding methods on a set of prompts."""
