"""Times engines round-robin, in groups that fit in memory together.

A shared machine's speed drifts over minutes. Interleaving exposes every engine in a group to the
same drift.
"""

import re
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch

from benchmarks.engines import EngineVariant
from benchmarks.report import EngineResult
from benchmarks.workloads import NEW_TOKENS, WARMUP_TOKENS, BenchmarkError, PromptPartition
from counterpoint.models.resources import get_free_memory

# Another engine joins a group only if this multiple of the group's largest RSS is still free.
_MEMORY_HEADROOM_FACTOR = 1.5


@dataclass(frozen=True)
class EngineFailure:
    result: EngineResult
    error: BenchmarkError


def run_interleaved(
    entries: Iterable[tuple[EngineVariant, EngineResult]], prompts: PromptPartition
) -> Iterator[EngineResult | EngineFailure]:
    """Yield each engine's final result or its failure. A failure does not stop the other engines.

    Each entry pairs an engine with a result that has no rounds yet.
    """
    pending_entries = deque(entries)
    while pending_entries:
        free_bytes = get_free_memory(torch.device("cpu"))
        engine_group = []
        rss_sizes: list[int] = []
        with ExitStack() as stack:
            while pending_entries and _can_fit_another_engine(rss_sizes, free_bytes):
                config, empty_result = pending_entries.popleft()
                round_iterator = stack.enter_context(
                    closing(_run_rounds(config, empty_result, prompts))
                )
                outcome = next(round_iterator)  # starts the engine and warms it up
                if isinstance(outcome, EngineFailure):
                    yield outcome
                else:
                    engine_group.append(round_iterator)
                    rss_sizes.append(outcome.steady_rss_bytes or 0)
            for round_number in range(1, len(prompts.rounds) + 1):
                is_last_round = round_number == len(prompts.rounds)
                for round_iterator in engine_group:
                    # The outcome is None if the engine failed in an earlier round.
                    outcome = next(round_iterator, None)
                    if outcome and (is_last_round or isinstance(outcome, EngineFailure)):
                        yield outcome


def _can_fit_another_engine(rss_sizes: list[int], free_bytes: int) -> bool:
    return sum(rss_sizes) + _MEMORY_HEADROOM_FACTOR * max(rss_sizes, default=0) <= free_bytes


def _run_rounds(
    config: EngineVariant, result: EngineResult, prompts: PromptPartition
) -> Generator[EngineResult | EngineFailure, None, None]:
    """Yield the accumulated result after the warmup, and again after each round."""
    try:
        with config.start_engine() as engine:
            engine.run_round(prompts.warmup, 1, WARMUP_TOKENS)
            yield replace(result, **_get_memory_usage(engine.pid))
            for round_prompts in prompts.rounds:
                metrics = engine.run_round(round_prompts, result.num_clients, NEW_TOKENS)
                expected_tokens = len(round_prompts) * NEW_TOKENS
                if metrics.num_output_tokens != expected_tokens:
                    raise BenchmarkError(
                        f"The engine returned {metrics.num_output_tokens} tokens "
                        f"of {expected_tokens} requested."
                    )
                rounds = [*result.rounds, metrics]
                result = replace(result, rounds=rounds, **_get_memory_usage(engine.pid))
                yield result
    except BenchmarkError as error:
        yield EngineFailure(result, error)


def _get_memory_usage(pid: int | None) -> dict[str, int | None]:
    """Return the RSS fields of an `EngineResult`. The peak is available only on Linux."""
    if pid is None:
        return {}
    status_path = Path(f"/proc/{pid}/status")
    status = status_path.read_text() if status_path.exists() else ""
    peak_match = re.search(r"VmHWM:\s*(\d+) kB", status)
    return {
        "peak_rss_bytes": int(peak_match[1]) * 1024 if peak_match else None,
        "steady_rss_bytes": psutil.Process(pid).memory_info().rss,
    }
