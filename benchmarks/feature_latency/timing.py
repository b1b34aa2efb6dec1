"""Sends a case's requests, and computes their minimum latency under the roofline model."""

import json
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain

import httpx

from benchmarks.feature_latency.cases import BenchmarkCase, ClientSchedule, RequestBody
from benchmarks.load import TIMEOUT_SECONDS
from benchmarks.roofline import Roofline
from benchmarks.workloads import BenchmarkError


@dataclass(frozen=True)
class RequestUsage:
    num_prompt_tokens: int  # excludes prefix-cache hits
    num_output_tokens: int
    num_decode_steps: int  # output tokens per choice
    num_expert_seqs: int  # sequences that the expert runs in each decode step


@dataclass(frozen=True)
class CaseResult:
    seconds: float
    usages_by_client: Sequence[Sequence[RequestUsage]]

    @property
    def num_prompt_tokens(self) -> int:
        return sum(usage.num_prompt_tokens for usage in chain(*self.usages_by_client))

    @property
    def num_output_tokens(self) -> int:
        return sum(usage.num_output_tokens for usage in chain(*self.usages_by_client))

    def compute_min_seconds(
        self, roofline: Roofline, num_parameters: int, weight_bytes: int
    ) -> float:
        """Return a lower bound on the time of the expert's matmuls, without speculation.

        The bound is the larger of the total compute time and the slowest client's sequential time,
        in which prefill is compute-bound and each decode step reads all weights once.
        """
        compute_seconds_per_token = 2 * num_parameters / roofline.flops
        weight_read_seconds = weight_bytes / roofline.bytes_per_second
        total_tokens = sum(
            usage.num_prompt_tokens + usage.num_decode_steps * usage.num_expert_seqs
            for usage in chain(*self.usages_by_client)
        )
        min_seconds = total_tokens * compute_seconds_per_token
        for usages in self.usages_by_client:
            client_seconds = sum(
                usage.num_prompt_tokens * compute_seconds_per_token
                + usage.num_decode_steps * weight_read_seconds
                for usage in usages
            )
            min_seconds = max(min_seconds, client_seconds)
        return min_seconds


def send_request(http: httpx.Client, body: RequestBody) -> RequestUsage:
    response = http.post("/chat/completions" if "messages" in body else "/completions", json=body)
    if not response.is_success:
        raise BenchmarkError(f"The server returned HTTP {response.status_code}: {response.text}")
    if body.get("stream"):
        events_text = response.text.rpartition("\n\ndata: [DONE]")[0]
        payload = json.loads(events_text.rpartition("\n\ndata: ")[2])  # the last event
    else:
        payload = response.json()
    usage = payload.get("usage")
    if not usage:
        raise BenchmarkError(f"The server failed mid-stream: {payload}")
    num_choices = body.get("n", 1)
    num_terms = len((body.get("contrastive") or {}).get("terms", ()))
    return RequestUsage(
        num_prompt_tokens=usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"],
        num_output_tokens=usage["completion_tokens"],
        num_decode_steps=usage["completion_tokens"] // num_choices,
        num_expert_seqs=body.get("num_beams", num_choices) * (1 + num_terms),
    )


def create_http_client(url: str) -> httpx.Client:
    limits = httpx.Limits(max_connections=None)
    return httpx.Client(base_url=url, timeout=TIMEOUT_SECONDS, limits=limits, trust_env=False)


def run_case(http: httpx.Client, case: BenchmarkCase) -> CaseResult:
    def run_client(schedule: ClientSchedule) -> list[RequestUsage]:
        time.sleep(schedule.delay_seconds)
        return [send_request(http, body) for body in schedule.bodies]

    for body in case.warmup_bodies:
        send_request(http, body)
    start_time = time.perf_counter()
    with ThreadPoolExecutor(len(case.clients)) as pool:
        usages_by_client = list(pool.map(run_client, case.clients))
    return CaseResult(time.perf_counter() - start_time, usages_by_client)
