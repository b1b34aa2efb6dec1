"""The model runners. They own all tensors. Only they and the backends differ by device."""
