"""The interface of one causal language model over a paged KV cache, and checkpoint loading."""
