"""How engines are grouped by memory, and the order of their rounds."""

from contextlib import contextmanager

import pytest

from benchmarks import interleaving
from benchmarks.engines import EngineHandle, EngineVariant
from benchmarks.load import RoundMetrics
from benchmarks.report import EngineResult
from benchmarks.workloads import BenchmarkError, PromptPartition


@pytest.fixture
def run_fake_engines(monkeypatch):
    """Return a function that runs fake engines and returns their outcomes and an event log.

    Each engine has an RSS of 2 bytes.

    The event "a1" means that engine "a" ran the prompt "1", and "a." means that it stopped.
    """
    monkeypatch.setattr(interleaving, "_get_memory_usage", lambda pid: {"steady_rss_bytes": 2})
    events = []

    def create_entry(name, failing_event):
        def run_round(prompts, num_clients, max_tokens):
            events.append(name + prompts[0])
            if events[-1] == failing_event:
                raise BenchmarkError("Injected failure.")
            return RoundMetrics(max_tokens, 1, 1.0)

        @contextmanager
        def start_engine():
            try:
                yield EngineHandle(run_round)
            finally:
                events.append(f"{name}.")

        return EngineVariant("", start_engine), EngineResult("story", "fp32", 1, name, "")

    def run_fake_engines(names, free_bytes, failing_event=None):
        monkeypatch.setattr(interleaving, "get_free_memory", lambda device: free_bytes)
        entries = [create_entry(name, failing_event) for name in names]
        prompts = PromptPartition(warmup=["0"], rounds=[["1"], ["2"]])
        outcomes = list(interleaving.run_interleaved(entries, prompts))
        return outcomes, " ".join(events)

    return run_fake_engines


@pytest.mark.parametrize(
    ("free_bytes", "expected_events"),
    [
        (7, "a0 b0 c0 a1 b1 c1 a2 b2 c2 c. b. a."),
        (5, "a0 b0 a1 b1 a2 b2 b. a. c0 c1 c2 c."),
        (0, "a0 a1 a2 a. b0 b1 b2 b. c0 c1 c2 c."),
    ],
)
def test_engines_that_fit_in_memory_together_are_interleaved(
    run_fake_engines, free_bytes, expected_events
):
    outcomes, events = run_fake_engines("abc", free_bytes)
    assert events == expected_events
    round_counts = [(outcome.engine, len(outcome.rounds)) for outcome in outcomes]
    assert round_counts == [("a", 2), ("b", 2), ("c", 2)]


@pytest.mark.parametrize("failing_event", ["a0", "a1", "a2"])
def test_failed_engine_stops_immediately_and_the_other_continues(run_fake_engines, failing_event):
    (failure, result), events = run_fake_engines("ab", 100, failing_event)
    assert f"{failing_event} a." in events
    assert (failure.result.engine, str(failure.error)) == ("a", "Injected failure.")
    assert (result.engine, len(result.rounds)) == ("b", 2)
