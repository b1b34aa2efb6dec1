"""Saves a run's results. The files are rewritten after each result, so a run can be interrupted."""

import json
import platform
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import psutil

from benchmarks.chart import render_chart
from benchmarks.load import RoundMetrics
from benchmarks.report import (
    EXPERT_ONLY_BASELINES,
    TRANSFORMERS,
    EngineResult,
    build_comparisons,
    format_report,
)
from benchmarks.roofline import Roofline, count_parameters
from benchmarks.workloads import WORKLOADS, BenchmarkError

# The public keys of results.json, where they differ from EngineResult and RoundMetrics field names.
_JSON_KEY_BY_FIELD = {
    "weight_dtype": "width",
    "num_clients": "clients",
    "rounds": "samples",
    "peak_rss_bytes": "peak_bytes",
    "steady_rss_bytes": "steady_bytes",
    "num_output_tokens": "tokens",
    "num_prompt_tokens": "prompt_tokens",
    "time_to_first_token": "first_token",
    "inter_token_latency": "inter_token",
    "max_chunk_interval": "longest_pause",
}
_FIELD_BY_JSON_KEY = {key: name for name, key in _JSON_KEY_BY_FIELD.items()}


@dataclass
class ResultStore:
    """The results of a run, and the writer of their JSON, Markdown and SVG files."""

    output_directory: Path
    # Describes the options that select each round's prompts. --update requires the same value.
    run_parameters: str
    roofline: Roofline
    notes: list[str]
    previous_results: list[EngineResult] = field(default_factory=list)  # loaded by --update
    results: list[EngineResult] = field(default_factory=list)

    @classmethod
    def create_empty(cls, output_directory: Path, run_parameters: str) -> Self:
        output_directory.mkdir(parents=True, exist_ok=True)
        cores = f"{psutil.cpu_count(logical=False)} {platform.machine()} cores"
        notes = [f"{platform.system()} on {cores}; {run_parameters}."]
        return cls(output_directory, run_parameters, Roofline.measure_hardware(), notes)

    @classmethod
    def from_directory(cls, output_directory: Path, run_parameters: str) -> Self:
        saved = json.loads((output_directory / "results.json").read_text())
        if saved["plan"] != run_parameters:
            raise BenchmarkError(
                f"The results in {output_directory} used different parameters: {saved['plan']}."
            )
        notes = [saved["notes"][0], "The results come from more than one run."]
        previous_results = [_deserialize_result(entry) for entry in saved["results"]]
        roofline = Roofline(**saved["ceilings"])
        return cls(output_directory, run_parameters, roofline, notes, previous_results)

    def add_result(self, result: EngineResult) -> None:
        self.previous_results = [old for old in self.previous_results if old.key != result.key]
        self.results.append(result)
        self.write_files()

    def write_files(self) -> str:
        """Write results.json, results.md and chart.svg. Return the Markdown report."""
        results = [*self.previous_results, *self.results]
        comparisons = build_comparisons(results)
        workloads = {WORKLOADS[comparison.workload] for comparison in comparisons}
        parameter_counts = {
            model_name: count_parameters(model_name)
            for workload in workloads
            for model_name in (workload.expert, workload.amateur)
        }
        speedups = {
            comparison.label: {
                "baseline": comparison.compute_speedup(TRANSFORMERS),
                "peers": comparison.compute_speedup(*EXPERT_ONLY_BASELINES),
            }
            for comparison in comparisons
        }
        data = {
            "plan": self.run_parameters,
            "ratios": speedups,
            "ceilings": asdict(self.roofline),
            "parameters": parameter_counts,
            "notes": self.notes,
            "results": [_serialize_result(result) for result in results],
        }
        report = format_report(comparisons, self.roofline, parameter_counts, self.notes)
        (self.output_directory / "results.json").write_text(json.dumps(data, indent=1) + "\n")
        (self.output_directory / "results.md").write_text(report)
        (self.output_directory / "chart.svg").write_text(render_chart(comparisons))
        return report


def _serialize_result(result: EngineResult) -> dict[str, Any]:
    entry = _rename_keys(asdict(result), _JSON_KEY_BY_FIELD)
    entry["samples"] = [_rename_keys(sample, _JSON_KEY_BY_FIELD) for sample in entry["samples"]]
    return {"rate": result.throughput, **entry}


def _deserialize_result(entry: dict[str, Any]) -> EngineResult:
    fields = _rename_keys(entry, _FIELD_BY_JSON_KEY)
    del fields["rate"]  # derived from the rounds
    fields["rounds"] = [
        RoundMetrics(**_rename_keys(sample, _FIELD_BY_JSON_KEY)) for sample in entry["samples"]
    ]
    return EngineResult(**fields)


def _rename_keys(data: dict[str, Any], new_keys: dict[str, str]) -> dict[str, Any]:
    return {new_keys.get(key, key): value for key, value in data.items()}
