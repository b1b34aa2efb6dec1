"""Decides which tokens run in each step, and owns all sequence and KV block state. No tensors."""
