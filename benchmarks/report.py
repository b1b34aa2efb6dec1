"""Groups benchmark results into comparisons, and formats them as Markdown."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from statistics import median

from benchmarks.load import RoundMetrics
from benchmarks.roofline import BYTES_PER_WEIGHT, Roofline
from benchmarks.workloads import NEW_TOKENS, WORKLOADS

COUNTERPOINT = "counterpoint"
SPECULATION_OFF = "speculation-off"
TRANSFORMERS = "transformers"
EXPERT_ONLY_BASELINES = ("openvino", "llama.cpp")
ENGINES = (COUNTERPOINT, SPECULATION_OFF, TRANSFORMERS, *EXPERT_ONLY_BASELINES)


@dataclass(frozen=True)
class EngineResult:
    """The measurements of one engine configuration at one client count."""

    workload: str
    weight_dtype: str | None  # None for transformers, which is compared with every dtype
    num_clients: int
    engine: str
    settings: str
    rounds: Sequence[RoundMetrics] = ()
    peak_rss_bytes: int | None = None  # since the process started
    steady_rss_bytes: int | None = None  # after the last round

    @property
    def key(self) -> tuple[str, str | None, int, str]:
        """Results with the same key differ only in `settings`, and the fastest is reported."""
        return self.workload, self.weight_dtype, self.num_clients, self.engine

    @property
    def throughput(self) -> float:
        return median(metrics.throughput for metrics in self.rounds)

    def get_median_latency(self, field_name: str) -> float | None:
        latencies = [getattr(metrics, field_name) for metrics in self.rounds]
        return None if None in latencies else median(latencies)


@dataclass(frozen=True)
class Comparison:
    """Each engine's fastest result for one workload, weight dtype and client count."""

    workload: str
    weight_dtype: str
    num_clients: int
    best_results: Mapping[str, EngineResult]  # by engine name

    @property
    def label(self) -> str:
        noun = "clients" if self.num_clients > 1 else "client"
        return f"{self.workload}, {self.weight_dtype}, {self.num_clients} {noun}"

    def get_throughput(self, engine: str) -> float | None:
        return self.best_results[engine].throughput if engine in self.best_results else None

    def compute_speedup(self, *engines: str) -> float | None:
        """Return Counterpoint's throughput divided by that of the fastest of `engines`."""
        throughputs = [self.get_throughput(name) for name in engines if name in self.best_results]
        if not throughputs or COUNTERPOINT not in self.best_results:
            return None
        return self.best_results[COUNTERPOINT].throughput / max(throughputs)


def build_comparisons(results: Sequence[EngineResult]) -> list[Comparison]:
    keys = {
        (result.workload, result.weight_dtype, result.num_clients)
        for result in results
        if result.weight_dtype
    }
    if not keys:  # only transformers was measured
        keys = {(result.workload, "fp32", result.num_clients) for result in results}
    client_counts = sorted({num_clients for _, _, num_clients in keys})
    slowest_first = sorted(results, key=lambda result: result.throughput)
    comparisons = []
    for workload, weight_dtype, num_clients in product(WORKLOADS, BYTES_PER_WEIGHT, client_counts):
        if (workload, weight_dtype, num_clients) not in keys:
            continue
        best_results = {
            result.engine: result  # a faster result overwrites a slower one
            for result in slowest_first
            if (result.workload, result.num_clients) == (workload, num_clients)
            and result.weight_dtype in (weight_dtype, None)
        }
        comparisons.append(Comparison(workload, weight_dtype, num_clients, best_results))
    return comparisons


def _format_number(value: float | None, spec: str, scale: float = 1, unit: str = "") -> str:
    return "" if value is None else f"{value * scale:{spec}}{unit}"


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a Markdown table, omitting columns whose cells are all empty."""
    columns = []
    for heading, *cells in zip(header, *rows, strict=True):
        if any(cells):
            width = max(map(len, [heading, *cells]))
            columns.append([text.ljust(width) for text in (heading, "-" * width, *cells)])
    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*columns, strict=True))


def _format_throughput_table(comparisons: Sequence[Comparison]) -> str:
    speedup_columns = {
        "vs transformers": [TRANSFORMERS],
        "vs fastest expert-only": EXPERT_ONLY_BASELINES,
        "vs speculation off": [SPECULATION_OFF],
    }
    rows = []
    for comparison in comparisons:
        row = [comparison.label]
        for engine in ENGINES:
            row.append(_format_number(comparison.get_throughput(engine), ".1f"))
        for engines in speedup_columns.values():
            row.append(_format_number(comparison.compute_speedup(*engines), ".2f", unit="x"))
        rows.append(row)
    return format_table(["Tokens/s", *ENGINES, *speedup_columns], rows)


def _format_latency_and_memory_table(
    comparisons: Sequence[Comparison], roofline: Roofline, parameter_counts: Mapping[str, int]
) -> str:
    def format_row(comparison: Comparison, result: EngineResult) -> list[str]:
        workload = WORKLOADS[comparison.workload]
        dtype = comparison.weight_dtype
        expert_parameters = parameter_counts[workload.expert]
        total_parameters = expert_parameters + parameter_counts[workload.amateur]
        utilization = median(
            roofline.compute_utilization(metrics, result.num_clients, expert_parameters, dtype)
            for metrics in result.rounds
        )
        weight_bytes = total_parameters * BYTES_PER_WEIGHT[dtype]
        memory_sizes = (weight_bytes, result.steady_rss_bytes, result.peak_rss_bytes)
        return [
            comparison.label + (", speculation off" if result.engine == SPECULATION_OFF else ""),
            _format_number(result.get_median_latency("time_to_first_token"), ".0f", 1e3, " ms"),
            _format_number(result.get_median_latency("inter_token_latency"), ".1f", 1e3, " ms"),
            _format_number(utilization, ".0%"),
            *(_format_number(size, ".2f", 1e-9, " GB") for size in memory_sizes),
        ]

    header = ["Counterpoint", "TTFT", "ITL", "Of roofline", "Weights", "Steady RSS", "Peak RSS"]
    rows = [
        format_row(comparison, comparison.best_results[engine])
        for engine in (COUNTERPOINT, SPECULATION_OFF)
        for comparison in comparisons
        if engine in comparison.best_results
    ]
    return format_table(header, rows)


def _format_settings_table(comparisons: Sequence[Comparison]) -> str:
    rows = []
    for comparison, engine in product(comparisons, ENGINES):
        if engine not in comparison.best_results:
            continue
        result = comparison.best_results[engine]
        throughputs = ", ".join(f"{metrics.throughput:.1f}" for metrics in result.rounds)
        peak_rss = _format_number(result.peak_rss_bytes, ".2f", 1e-9, " GB")
        rows.append([comparison.label, engine, throughputs, peak_rss, result.settings])
    return format_table(["Comparison", "Engine", "Tokens/s by round", "Peak RSS", "Settings"], rows)


def format_report(
    comparisons: Sequence[Comparison],
    roofline: Roofline,
    parameter_counts: Mapping[str, int],
    notes: Sequence[str],
) -> str:
    sections = [
        f"Greedy decoding, {NEW_TOKENS} new tokens per request, median of the rounds. Counterpoint "
        "and transformers (always float32) use contrastive decoding; OpenVINO and llama.cpp run "
        "the expert alone. Counterpoint and llama.cpp are called over HTTP, the others in process.",
        _format_throughput_table(comparisons),
        f"This machine reads {roofline.bytes_per_second / 1e9:.1f} GB/s and computes "
        f"{roofline.flops / 1e9:.0f} GFLOP/s in float32. The roofline is the resulting limit for "
        "the expert alone, at one token per forward pass; speculative decoding and integer "
        "arithmetic can exceed it. Weights is the size of both models in the row's dtype.",
        _format_latency_and_memory_table(comparisons, roofline, parameter_counts),
        _format_settings_table(comparisons),
        "\n".join(f"- {note}" for note in notes),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"
