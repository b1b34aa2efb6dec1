"""Runs a server subprocess, and kills it if it exceeds a memory limit."""

import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from tests.api.harness import TIMEOUT_SECONDS, read_metrics, wait_until

MB = 1_000_000
MAX_MEMORY_BYTES = 2000 * MB


@dataclass
class ServerProcess:
    process: psutil.Popen
    log_path: Path
    http: httpx.Client
    peak_rss: int = 0  # in bytes; tests may reset it

    @property
    def rss(self):
        return self.process.memory_info().rss

    def get_metrics(self):
        return read_metrics(self.http)

    def wait_until_idle(self):
        """Wait until no request is active and KV usage is 0, then assert that /health is 200."""
        gauge_prefixes = "num_requests_", "kv_cache_usage_perc"

        def is_idle():
            metric_samples = self.get_metrics().items()
            return not any(
                value for name, value in metric_samples if name.startswith(gauge_prefixes)
            )

        wait_until(is_idle)
        assert self.http.get("/health").status_code == 200

    def monitor_memory(self):
        with suppress(psutil.NoSuchProcess):
            while self.peak_rss <= MAX_MEMORY_BYTES:
                self.peak_rss = max(self.peak_rss, self.rss)
                time.sleep(0.02)
            print(f"Killing the server: its RSS exceeds {MAX_MEMORY_BYTES // MB} MB.")
            self.process.kill()


@contextmanager
def run_server_process(log_path, *flags):
    command = [
        sys.executable,
        "-m",
        "tests.soak.fault_injection",
        "serve",
        "--port=0",
        *map(str, flags),
    ]
    with (
        log_path.open("w") as log_file,
        psutil.Popen(command, stdout=log_file, stderr=subprocess.STDOUT) as process,
    ):
        try:
            # The first start compiles the kernels.
            deadline = time.monotonic() + 5 * TIMEOUT_SECONDS
            while not (banner := re.search(r"Serving .* at (http\S+)", log_path.read_text())):
                assert process.poll() is None and time.monotonic() < deadline, log_path.read_text()
                time.sleep(0.1)
            with httpx.Client(base_url=banner[1], timeout=TIMEOUT_SECONDS, trust_env=False) as http:
                server = ServerProcess(process, log_path, http)
                threading.Thread(target=server.monitor_memory, daemon=True).start()
                yield server
            process.terminate()
            assert process.wait(TIMEOUT_SECONDS) == 0
        finally:
            if process.poll() is None:
                process.kill()
