"""The latency of a model's forward pass as a function of its token count, on this machine."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

type FloatArray = NDArray[np.float64]

PROFILED_TOKEN_COUNTS = (1, 6, 9, 12, 24, 48)


class LatencyModel:
    """A piecewise-linear latency curve, initialized at warm-up and updated by later passes."""

    def __init__(self, profiled_seconds: Sequence[float]) -> None:
        # Past the last profiled count, latency is proportional to the token count.
        max_tokens, max_seconds = PROFILED_TOKEN_COUNTS[-1], profiled_seconds[-1]
        self._token_counts = np.array([*PROFILED_TOKEN_COUNTS, 1000 * max_tokens], np.float64)
        self._seconds = np.array([*profiled_seconds, 1000 * max_seconds], np.float64)
        self._enforce_monotonicity()

    @property
    def max_low_latency_tokens(self) -> int:
        """The token count whose latency is 1.5 times that of one token."""
        return int(np.interp(1.5 * self._seconds[0], self._seconds[:-1], PROFILED_TOKEN_COUNTS))

    def predict_seconds(self, num_tokens: float) -> float:
        return float(np.interp(num_tokens, self._token_counts, self._seconds))

    def predict_seconds_array(self, token_counts: FloatArray) -> FloatArray:
        return np.interp(token_counts, self._token_counts, self._seconds)

    @contextmanager
    def measure_pass(self, num_tokens: int) -> Iterator[None]:
        start_time = time.perf_counter()
        yield
        self.record_pass(num_tokens, time.perf_counter() - start_time)

    def record_pass(self, num_tokens: int, seconds: float) -> None:
        # A prediction error mostly comes from machine load or context length, which affect every
        # token count. So all of `_seconds` is multiplied by `ratio ** 0.1`, with the exponent
        # rising to 0.2 at `num_tokens`. `ratio` is clamped to limit the effect of an outlier.
        ratio = min(max(seconds / self.predict_seconds(num_tokens), 0.75), 1.33)
        log_distances = np.log(self._token_counts / min(num_tokens, PROFILED_TOKEN_COUNTS[-1]))
        proximities = np.maximum(0, 1 - np.abs(log_distances))
        proximities[-1] = proximities[-2]
        self._seconds *= ratio ** (0.1 + 0.1 * proximities)
        self._enforce_monotonicity()

    def _enforce_monotonicity(self) -> None:
        """Make latency non-decreasing in the token count, and latency per token non-increasing."""
        seconds_per_token = np.minimum.accumulate(self._seconds / self._token_counts)
        self._seconds = np.maximum.accumulate(seconds_per_token * self._token_counts)
