"""A roofline model: the throughput limit set by this machine's memory bandwidth and FLOP/s."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from timeit import repeat
from typing import Self

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.load import RoundMetrics
from benchmarks.workloads import NEW_TOKENS

BYTES_PER_WEIGHT = {"fp32": 4, "fp16": 2, "bf16": 2, "int8": 1}


@cache
def count_parameters(model_name: str) -> int:
    config = AutoConfig.from_pretrained(model_name)
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config).num_parameters()


def _measure_min_seconds(*implementations: Callable[[], object]) -> float:
    """Return the fastest implementation's time.

    NumPy and torch use different BLAS libraries, and which one is faster depends on the CPU vendor.
    """
    return min(min(repeat(function, number=1, repeat=8)) for function in implementations)


@dataclass(frozen=True)
class Roofline:
    bytes_per_second: float  # memory read bandwidth
    flops: float  # float32 operations per second

    @classmethod
    def measure_hardware(cls) -> Self:
        large_array = np.ones((2**16, 2**12), np.float32)  # 1 GiB, larger than any CPU cache
        large_tensor = torch.from_numpy(large_array)
        read_seconds = _measure_min_seconds(
            large_tensor.sum,
            lambda: large_tensor @ large_tensor[0],
            lambda: large_array @ large_array[0],
        )
        square_array = np.ones((2048, 2048), np.float32)
        square_tensor = torch.from_numpy(square_array)
        matmul_seconds = _measure_min_seconds(
            lambda: square_tensor @ square_tensor, lambda: square_array @ square_array
        )
        return cls(large_array.nbytes / read_seconds, 2 * len(square_array) ** 3 / matmul_seconds)

    def compute_utilization(
        self, metrics: RoundMetrics, num_clients: int, num_parameters: int, weight_dtype: str
    ) -> float:
        """Return the measured throughput as a fraction of the expert-only roofline.

        The roofline assumes one token per sequence per forward pass. A pass takes the longer of
        reading every weight once, and 2 FLOPs per weight per token. Speculative decoding and
        lower-precision arithmetic can both give a result above 1.
        """
        read_seconds_per_weight = BYTES_PER_WEIGHT[weight_dtype] / self.bytes_per_second

        def predict_forward_seconds(num_tokens: float) -> float:
            return num_parameters * max(read_seconds_per_weight, 2 * num_tokens / self.flops)

        num_batches = metrics.num_output_tokens / (num_clients * NEW_TOKENS)
        prefill_seconds = predict_forward_seconds(metrics.num_prompt_tokens / num_batches)
        decode_seconds = (NEW_TOKENS - 1) * predict_forward_seconds(num_clients)
        return num_batches * (prefill_seconds + decode_seconds) / metrics.seconds
