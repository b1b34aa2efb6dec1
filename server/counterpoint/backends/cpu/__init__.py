"""Numba kernels. They are batch-invariant: a row's bits do not depend on the other rows."""
