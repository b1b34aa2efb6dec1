"""The device for Triton kernels: a GPU under `make test-gpu`, otherwise the CPU (interpreted)."""

import os

import pytest
import torch

IS_INTERPRETED = os.environ["TRITON_INTERPRET"] == "1"
DEVICE = torch.device("cpu") if IS_INTERPRETED else torch.device("cuda", 0)

requires_gpu = pytest.mark.skipif(IS_INTERPRETED, reason="requires a GPU: run `make test-gpu`")
requires_interpreter = pytest.mark.skipif(not IS_INTERPRETED, reason="does not use a GPU")
