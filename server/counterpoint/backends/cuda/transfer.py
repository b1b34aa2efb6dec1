"""Device selection, and host-to-device copies that never block the host."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def use_device(device: torch.device) -> AbstractContextManager[None]:
    """Make a CUDA `device` current, since Triton launches on it. Other devices are ignored."""
    return torch.cuda.device(device if device.type == "cuda" else -1)


def pin_array(array: NDArray[Any], device: torch.device) -> Tensor:
    """Return `array` as the source of an asynchronous copy to `device`.

    torch's pinned allocator does not reuse the buffer until the copy has run.
    """
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def copy_to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    return pin_array(array, device).to(device, non_blocking=True)
