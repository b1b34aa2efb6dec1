"""Code shared by both model runners: request state, forward passes, and lazily computed logits."""
