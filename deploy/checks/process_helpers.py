"""Subprocess and port helpers for the deployment checks."""

import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

REPOSITORY_ROOT = Path(__file__).parents[2]


def run_command(*command, cwd=REPOSITORY_ROOT, **options):
    """Assert that `command` succeeds, and return its stdout."""
    result = subprocess.run(command, capture_output=True, text=True, cwd=cwd, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@contextmanager
def run_process(*command, **options):
    """Start `command`, and kill it and its descendants when the context exits."""
    with psutil.Popen(command, **options) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for target in [*process.children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        target.kill()


def get_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, timeout_seconds=600):
    """Poll `condition` until it is true. Connection errors count as false."""
    deadline = time.monotonic() + timeout_seconds
    while time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if condition():
                return
        time.sleep(0.5)
    raise AssertionError(f"The condition was still false after {timeout_seconds} s.")
