"""Formats the results as a Markdown table, as JSON and as a self-contained HTML page."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import jinja2

from counterpoint.atomic_write import open_atomic
from counterpoint.errors import StartupError
from counterpoint.evaluation.metrics import METRICS, Metric
from counterpoint.evaluation.prompts import Prompt
from counterpoint.evaluation.results import Result

MAX_DISPLAYED_PROMPTS = 20
RESULTS_FILE_NAME = "results.json"
HTML_FILE_NAME = "report.html"

# A report.html that any version of `counterpoint eval` wrote contains both of these.
_HTML_SIGNATURES = (b": decoding compared</title>", b"<h1>Decoding compared</h1>")


@dataclass(frozen=True)
class Report:
    """The results of all methods. The fields are the top-level keys of results.json."""

    expert: str
    amateur: str | None
    encoder: str | None
    prompts: Sequence[Prompt]
    results: Sequence[Result]

    @property
    def metrics(self) -> dict[str, Metric]:
        """The metrics that at least one result has."""
        metric_names = {name for result in self.results for name in result.metrics}
        return {name: metric for name, metric in METRICS.items() if name in metric_names}

    @property
    def rows(self) -> list[list[str]]:
        """The header row, then one row of formatted values per result."""
        rows = [["Method", *(metric.heading for metric in self.metrics.values()), "Tokens/s"]]
        for result in self.results:
            throughput = f"{result.tokens_per_second:.1f}" if result.tokens_per_second else ""
            cells = [_format_cell(result, name) for name in self.metrics]
            rows.append([result.name, *cells, throughput])
        return rows

    @property
    def legend(self) -> str:
        encoder_note = f" Coherence is computed with {self.encoder}." if self.encoder else ""
        return (
            f"Brackets show 95% bootstrap intervals over {len(self.prompts)} prompts; * marks a "
            f"significant difference from {self.results[0].name}.{encoder_note}"
        )

    def format_table(self) -> str:
        """Return a Markdown table with aligned columns, followed by the legend."""
        headings, *rows = self.rows
        widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
        lines = [
            "| " + " | ".join(map(str.ljust, row, widths)) + " |"
            for row in [headings, ["-" * width for width in widths], *rows]
        ]
        return "\n".join([*lines, "", self.legend])

    def write_files(self, output_directory: Path) -> None:
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader("counterpoint.evaluation", ""),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
        )
        template = environment.get_template("report.html")
        html = template.render(report=self, max_displayed_prompts=MAX_DISPLAYED_PROMPTS)
        results = asdict(self, dict_factory=_create_json_object)
        results_json = json.dumps(results, indent=1, ensure_ascii=False)
        for file_name, content in (HTML_FILE_NAME, html), (RESULTS_FILE_NAME, results_json):
            with open_atomic(output_directory / file_name) as file:
                file.write(content.encode())


def check_output_directory(directory: Path) -> None:
    """Raise if `Report.write_files` would replace a file that it did not write."""
    for file_name, is_report in (
        (RESULTS_FILE_NAME, _is_json_report),
        (HTML_FILE_NAME, _is_html_report),
    ):
        path = directory / file_name
        if path.exists() and not (path.is_file() and is_report(path.read_bytes())):
            raise StartupError(
                f"{path} was not written by `counterpoint eval`: choose another --output, or add "
                "--overwrite."
            )


def _create_json_object(items: list[tuple[str, Any]]) -> dict[str, Any]:
    """Convert dataclass fields for results.json, where `Prompt.location` has the key "place"."""
    return {"place" if name == "location" else name: value for name, value in items}


def _is_json_report(content: bytes) -> bool:
    try:
        saved = json.loads(content)
    except (ValueError, RecursionError):
        return False
    return isinstance(saved, dict) and saved.keys() == {field.name for field in fields(Report)}


def _is_html_report(content: bytes) -> bool:
    return all(signature in content for signature in _HTML_SIGNATURES)


def _format_cell(result: Result, metric_name: str) -> str:
    if not (estimate := result.metrics.get(metric_name)):
        return ""
    decimal_places = METRICS[metric_name].decimal_places
    value, low, high = (f"{number:.{decimal_places}f}" for number in asdict(estimate).values())
    difference = result.differences.get(metric_name)
    return f"{value}{'*' if difference and difference.excludes_zero else ''} [{low}, {high}]"
