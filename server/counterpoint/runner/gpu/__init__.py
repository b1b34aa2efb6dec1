"""The parts of the GPU runner. None of them waits for the device while it launches a step."""
