"""Prometheus metrics. A metric that vLLM also has keeps vLLM's name, under our prefix."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

from prometheus_client import CollectorRegistry, Counter, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from counterpoint.engine.protocol import EngineLimits, IterationStats, SchedulerStats

PREFIX = "counterpoint_"
SUCCESS_REASONS = "stop", "length"
FAILURE_REASONS = "abort", "error", "grammar", "timeout"

_LATENCY_BUCKETS = (
    *(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5),
    *(1, 2.5, 5, 10, 30, 60, 120, 300),
)
_PLAUSIBLE_SET_SIZE_BUCKETS = 1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 256, 1024

# A field of `IterationStats` -> the name and description of its counter.
_ITERATION_COUNTERS = {
    "num_preemptions": ("num_preemptions", "Sequences preempted for lack of KV blocks."),
    "num_cache_queries": ("prefix_cache_queries", "Prompt tokens looked up in the cache."),
    "num_cache_hits": ("prefix_cache_hits", "Prompt tokens found in the cache."),
    "num_overrides": ("contrast_overrides", "Times the contrast changed the top-1 token."),
    "num_amateur_skips": ("amateur_skips", "Contrasted tokens sampled without the amateur."),
    "num_draft_tokens": ("spec_decode_num_draft_tokens", "Draft tokens verified."),
    "num_accepted_tokens": ("spec_decode_num_accepted_tokens", "Draft tokens accepted."),
}


class Histogram(Collector):
    """A histogram without locks. prometheus_client's locks are too slow to take for every token."""

    def __init__(self, name: str, description: str, buckets: Sequence[float]) -> None:
        self._name = PREFIX + name
        self._description = description
        self._upper_bounds = [*map(float, buckets), float("inf")]
        self._bucket_labels = [*map(floatToGoString, self._upper_bounds)]
        self._bucket_counts = [0] * len(self._upper_bounds)
        self._sum = 0.0

    def observe(self, value: float, count: int = 1) -> None:
        self._bucket_counts[bisect_left(self._upper_bounds, value)] += count
        self._sum += value * count

    def collect(self) -> Iterator[Metric]:
        buckets = list(zip(self._bucket_labels, accumulate(self._bucket_counts), strict=True))
        yield HistogramMetricFamily(self._name, self._description, buckets, self._sum)


class EngineGauges(Collector):
    """The engine's gauges. They are computed at each scrape, and cost nothing between scrapes."""

    def __init__(
        self,
        get_stats: Callable[[], SchedulerStats],
        is_healthy: Callable[[], bool],
        limits: EngineLimits,
    ) -> None:
        self._limits = limits
        self._get_stats = get_stats
        self._is_healthy = is_healthy

    def collect(self) -> Iterator[Metric]:
        stats = self._get_stats()
        for name, description, value in (
            ("healthy", "1 while the engine makes progress.", self._is_healthy()),
            ("num_requests_running", "Sequences in the batch.", stats.num_running),
            ("num_requests_waiting", "Sequences in the queue.", stats.num_waiting),
        ):
            yield GaugeMetricFamily(PREFIX + name, description, value)
        description = "The fraction of KV blocks that active requests hold, from 0 to 1."
        usage = GaugeMetricFamily(PREFIX + "kv_cache_usage_perc", description, labels=["model"])
        for model, fraction in stats.kv_usage.items():
            usage.add_metric([model], fraction)
        yield usage
        description = "1 if the model's GPU kernels or CUDA graphs failed the startup self-test."
        fallback = GaugeMetricFamily(PREFIX + "kernel_fallback", description, labels=["model"])
        for model in sorted(self._limits.models):
            fallback.add_metric([model], model in self._limits.degraded_models)
        yield fallback


class Metrics:
    """One engine's metrics. As in vLLM, a "request" is a sequence, except in `http_requests`."""

    def __init__(self, gauges: EngineGauges) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(gauges)
        ProcessCollector(registry=self.registry)
        add_counter, add_histogram = self._add_counter, self._add_histogram

        self.http_requests = add_counter("http_requests", "HTTP requests.", "route", "status")
        successes = add_counter("request_success", "Sequences that finished.", "finished_reason")
        failures = add_counter("request_failure", "Sequences that failed or aborted.", "reason")
        self.finished_by_reason = {reason: successes.labels(reason) for reason in SUCCESS_REASONS}
        self.finished_by_reason |= {reason: failures.labels(reason) for reason in FAILURE_REASONS}
        self.prompt_tokens = add_counter("prompt_tokens", "Prompt tokens admitted, cached or not.")
        self.generation_tokens = add_counter("generation_tokens", "Tokens generated.")

        self.queue_time = add_histogram(
            "request_queue_time_seconds", "Time until a sequence is first scheduled."
        )
        self.time_to_first_token = add_histogram(
            "time_to_first_token_seconds", "Time until a sequence's first token."
        )
        self.inter_token_latency = add_histogram(
            "inter_token_latency_seconds", "Time between two tokens of a sequence."
        )
        self.e2e_latency = add_histogram(
            "e2e_request_latency_seconds", "Time until a sequence's last token."
        )
        self.step_time = add_histogram("step_seconds", "Time for one engine step.")

        self._forward_seconds = add_counter("forward_seconds", "Time in forward passes.", "model")
        self._plausible_set_size = add_histogram(
            "plausible_tokens", "The plausible set's size.", _PLAUSIBLE_SET_SIZE_BUCKETS
        )
        self._counters_by_field = {
            field: add_counter(name, description)
            for field, (name, description) in _ITERATION_COUNTERS.items()
        }

    def record_iteration(self, stats: IterationStats) -> None:
        for field, counter in self._counters_by_field.items():
            if amount := getattr(stats, field):
                counter.inc(amount)
        for size, num_tokens in stats.plausible_set_sizes.items():
            self._plausible_set_size.observe(size, num_tokens)
        for model, seconds in stats.forward_seconds.items():
            self._forward_seconds.labels(model).inc(seconds)

    def _add_counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(PREFIX + name, description, labels, registry=self.registry)

    def _add_histogram(
        self, name: str, description: str, buckets: Sequence[float] = _LATENCY_BUCKETS
    ) -> Histogram:
        histogram = Histogram(name, description, buckets)
        self.registry.register(histogram)
        return histogram
