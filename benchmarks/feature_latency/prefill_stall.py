"""Measures the inter-token latency of concurrent streams during the prefill of one long prompt."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from threading import Event
from typing import Self

import httpx
import numpy as np

from benchmarks.feature_latency.cases import PromptSource, build_completion_body
from benchmarks.feature_latency.timing import send_request
from benchmarks.load import TIMEOUT_SECONDS
from benchmarks.workloads import NEW_TOKENS, BenchmarkError

NUM_STREAMS = 16


@dataclass(frozen=True)
class PrefillStall:
    """Inter-token latencies, in seconds, around the prefill of a long prompt."""

    latency_before: float  # median
    latency_after: float  # median; higher, as attention cost grows with sequence length
    max_latency: float  # during the prefill
    # Each latency during the prefill, divided by the latency expected without the prefill, which is
    # interpolated between `latency_before` and `latency_after`.
    slowdowns: Sequence[float]

    @classmethod
    def from_token_times(
        cls, token_times: Sequence[Sequence[float]], prefill_start: float, prefill_end: float
    ) -> Self:
        """`token_times` holds the arrival time of each token of each stream."""
        intervals = [interval for times in token_times for interval in pairwise(times)]
        latency_before = median(end - start for start, end in intervals if end <= prefill_start)
        latency_after = median(end - start for start, end in intervals if start >= prefill_end)
        overlapping_intervals = [
            (start, end) for start, end in intervals if end > prefill_start and start < prefill_end
        ]
        starts, ends = np.array(overlapping_intervals).T
        latencies = ends - starts
        baseline_latencies = np.interp(
            starts, (prefill_start, prefill_end), (latency_before, latency_after)
        )
        return cls(
            latency_before, latency_after, max(latencies), (latencies / baseline_latencies).tolist()
        )

    def __str__(self) -> str:
        return (
            f"The inter-token latency of {NUM_STREAMS} streams is {self.latency_before * 1e3:.0f} "
            f"ms before the long prompt and {self.latency_after * 1e3:.0f} ms after it. During its "
            f"prefill, the median slowdown is {median(self.slowdowns):.1f}x and the maximum is "
            f"{max(self.slowdowns):.1f}x. The maximum latency is {self.max_latency * 1e3:.0f} ms."
        )


def measure_prefill_stall(
    http: httpx.Client, prompts: PromptSource, prompt_length: int
) -> PrefillStall:
    streams_ready = Event()
    prefill_finished = Event()
    long_prompt_body = build_completion_body(
        prompts.generate_token_ids(prompt_length), max_tokens=1
    )

    def record_token_times(prompt: str) -> list[float]:
        # Request logprobs, so that tokens without text also produce a chunk.
        body = build_completion_body(prompt, max_tokens=prompt_length // 4, stream=True, logprobs=0)
        token_times = []
        num_tokens_after_prefill = 0
        with http.stream("POST", "/completions", json=body) as response:
            for _ in filter(None, response.iter_lines()):
                token_times.append(time.perf_counter())
                if prefill_finished.is_set():
                    num_tokens_after_prefill += 1
                if num_tokens_after_prefill == NEW_TOKENS:
                    return token_times
                if len(token_times) == NEW_TOKENS:
                    streams_ready.set()
        streams_ready.set()
        raise BenchmarkError(
            f"A stream ended less than {NEW_TOKENS} tokens after the long prompt's prefill."
        )

    with ThreadPoolExecutor(NUM_STREAMS) as pool:
        token_times = pool.map(record_token_times, prompts.text_prompts[:NUM_STREAMS])
        try:
            streams_ready.wait(TIMEOUT_SECONDS)
            prefill_start = time.perf_counter()
            send_request(http, long_prompt_body)
            prefill_end = time.perf_counter()
        finally:
            prefill_finished.set()
        return PrefillStall.from_token_times(list(token_times), prefill_start, prefill_end)
