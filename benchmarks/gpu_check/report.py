"""Results, printed and saved as they are measured, so that an interrupted run keeps them."""

import json
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any

import aiohttp


@dataclass
class Report:
    output_path: Path | None = None
    results: dict[str, dict[str, Any]] = field(default_factory=dict)
    failed_labels: list[str] = field(default_factory=list)
    start_time: float = field(default_factory=perf_counter)

    def add_result(self, label: str, values: Mapping[str, Any], *, failed: bool = False) -> None:
        self.results[label] = {**values, "failed": failed}
        if failed:
            self.failed_labels.append(label)
        formatted_values = " ".join(
            f"{name}={_format_value(value)}" for name, value in values.items()
        )
        elapsed = perf_counter() - self.start_time
        line = f"{elapsed:4.0f}s {label:34} {'FAILED ' * failed}{formatted_values}\n"
        print(line, end="", flush=True)
        if self.output_path:
            self.output_path.write_text(json.dumps(self.results, indent=1))

    @contextmanager
    def catch_failure(self, label: str) -> Iterator[None]:
        """Suppress an exception, and add it as the failed result of `label`."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, RuntimeError | TimeoutError | aiohttp.ClientError):
                traceback.print_exc()
            self.add_result(label, {"error": repr(error)}, failed=True)


def _format_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 100 else f"{round(value, 3):.3g}"
    return str(value)
