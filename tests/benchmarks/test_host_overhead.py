"""`benchmarks.host_overhead` patches the engine's loader, so a loader change can break it."""

import subprocess
import sys
from pathlib import Path


def test_the_step_time_and_the_http_throughput_are_reported():
    command = [sys.executable, "-m", "benchmarks.host_overhead", "--sequences=2", "--steps=2"]
    output = subprocess.check_output(command, text=True, cwd=Path(__file__).parents[2])
    assert "ms a step, median: 2 sequences" in output
    assert "over HTTP, median: 2 streams" in output
