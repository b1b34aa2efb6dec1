"""Timing one case. TTFT is the time to the first token, and TPOT the time for each later one."""

import asyncio
import random
import statistics
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from itertools import accumulate, pairwise
from time import perf_counter, thread_time

import numpy as np

from benchmarks.gpu_check.cases import Case
from benchmarks.gpu_check.client import Client, StreamedRequest, compute_acceptance_stats
from benchmarks.gpu_check.oracle import Oracle
from benchmarks.gpu_check.tokenizer import VocabularyLayout


async def measure_case(
    client: Client, case: Case, layout: VocabularyLayout
) -> tuple[dict[str, float], list[StreamedRequest]]:
    """Return the median of each statistic over the runs of `case`, and the streams of all runs."""
    token_ids = layout.shared_ids if case.uses_shared_ids else layout.independent_ids

    def build_stream(prompt_length: int, output_length: int) -> StreamedRequest:
        prompt = random.choices(token_ids, k=prompt_length)
        body = {"prompt": prompt, "max_tokens": output_length, "ignore_eos": True}
        return StreamedRequest(body | case.fields)

    initial_metrics = await client.fetch_metrics()
    runs: list[dict[str, float]] = []
    all_streams, repeat_count = [], case.repeat_count
    while repeat_count is None or len(runs) < repeat_count:
        streams = [
            build_stream(case.prompt_length, case.output_length) for _ in range(case.request_count)
        ]
        start_time = perf_counter()
        if case.arrival_pattern == "stall":
            runs.append(await _run_stall(client, streams, build_stream(case.long_prompt_length, 1)))
        else:
            runs.append(await _run_streams(client, streams, case))
        all_streams += streams
        duration = perf_counter() - start_time
        # By default, repeat short runs more often, because their timings are noisier.
        repeat_count = repeat_count or (7 if duration < 0.2 else 3 if duration < 2.5 else 1)
    medians = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
    acceptance = compute_acceptance_stats(initial_metrics, await client.fetch_metrics())
    return medians | {"runs": len(runs)} | acceptance, all_streams


def compute_output_statistics(
    oracle: Oracle, streams: Sequence[StreamedRequest]
) -> dict[str, float]:
    """Return how often the amateur's top-1 token was chosen, and how often a 4-gram repeats."""
    matches, repeated_count = [], 0
    for stream in streams:
        output = oracle.encode_text(stream.get_text())
        predicted = oracle.compute_logits("amateur", stream.body["prompt"], output).argmax(-1)
        matches += [
            top_id == token_id for top_id, token_id in zip(predicted.tolist(), output, strict=True)
        ]
        ngrams = [tuple(output[index : index + 4]) for index in range(len(output) - 3)]
        repeated_count += len(ngrams) - len(set(ngrams))
    return {
        "amateur_top1": statistics.fmean(matches),
        "repeated_4grams": repeated_count / len(matches),
    }


def find_max_gap(chunk_times: Sequence[float], start_time: float, end_time: float) -> float:
    """Return the longest interval between chunks that overlaps `start_time` to `end_time`."""
    intervals = pairwise(chunk_times)
    gaps = (right - left for left, right in intervals if right > start_time and left < end_time)
    return max(gaps, default=0.0)


@asynccontextmanager
async def _start_streams(
    client: Client, streams: Sequence[StreamedRequest], delays: Sequence[float]
) -> AsyncIterator[list[asyncio.Task[None]]]:
    """Yield a task for each stream, and close the unfinished streams on exit."""

    async def receive_stream(stream: StreamedRequest, delay: float) -> None:
        await asyncio.sleep(delay)
        await client.receive_stream(stream)

    tasks = [
        asyncio.create_task(receive_stream(stream, delay))
        for stream, delay in zip(streams, delays, strict=True)
    ]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _run_streams(
    client: Client, streams: list[StreamedRequest], case: Case
) -> dict[str, float]:
    delays = [0.0] * len(streams)
    if case.arrival_pattern == "poisson":
        generator = random.Random(0)  # Every run has the same arrival times.
        delays = list(accumulate(generator.expovariate(case.requests_per_second) for _ in streams))
    start_cpu_time = thread_time()
    async with _start_streams(client, streams, delays) as tasks:
        await asyncio.gather(*tasks)
    cpu_time = thread_time() - start_cpu_time

    token_count = sum(stream.count_tokens() for stream in streams)
    expected_count = len(streams) * case.output_length * case.fields.get("n", 1)
    if token_count != expected_count:
        raise RuntimeError(f"Received {token_count} tokens, expected {expected_count}.")
    start_times, first_chunk_times, last_chunk_times = np.array(
        [(stream.start_time, stream.chunk_times[0], stream.chunk_times[-1]) for stream in streams]
    ).T
    duration = float(last_chunk_times.max() - start_times.min())
    latencies = {"ttft": first_chunk_times - start_times}
    if case.output_length > 1:
        values = {"tokens_per_s": token_count / duration}
        latencies["tpot"] = (last_chunk_times - first_chunk_times) / (case.output_length - 1)
    else:
        values = {"prompt_tokens_per_s": len(streams) * case.prompt_length / duration}
    if len(streams) >= 128:  # If client_cpu is near 1, the client may be the bottleneck.
        values["client_cpu"] = cpu_time / duration
    percentiles = {"": 50}
    if case.arrival_pattern == "poisson":
        latencies["e2e"] = last_chunk_times - start_times
        percentiles = {"_p50": 50, "_p99": 99}
    return values | {
        f"{name}{suffix}_ms": 1000 * float(np.percentile(seconds, percentile))
        for name, seconds in latencies.items()
        for suffix, percentile in percentiles.items()
    }


async def _run_stall(
    client: Client, streams: list[StreamedRequest], long_stream: StreamedRequest
) -> dict[str, float]:
    async with _start_streams(client, streams, [0.0] * len(streams)) as tasks:
        streams_and_tasks = list(zip(streams, tasks, strict=True))

        async def wait_for_chunks(after_time: float) -> None:
            for stream, task in streams_and_tasks:
                while not task.done() and max(stream.chunk_times, default=0) <= after_time:
                    await asyncio.sleep(0.005)

        await wait_for_chunks(0)
        await client.receive_stream(long_stream)
        long_stream.count_tokens()  # Raises if the stream failed.
        start_time, end_time = long_stream.start_time, long_stream.chunk_times[0]
        await wait_for_chunks(end_time)
        for stream, task in streams_and_tasks:
            if task.done():  # Both calls raise if the stream failed.
                task.result()
                stream.count_tokens()
    max_gap = max(find_max_gap(stream.chunk_times, start_time, end_time) for stream in streams)
    return {
        "max_gap_ms": 1000 * max_gap,
        "long_prompt_ttft_ms": 1000 * (end_time - start_time),
        "active_streams": sum(stream.chunk_times[-1] > end_time for stream in streams),
    }
