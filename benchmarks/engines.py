"""Starts and stops the engines under test."""

import gc
import os
import shlex
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import httpx

from benchmarks.baselines import NO_TELEMETRY_ENV
from benchmarks.load import LoadGenerator, RoundMetrics
from benchmarks.workloads import ALPHA, BenchmarkError, Workload

COUNTERPOINT_COMMAND = [sys.executable, "-m", "counterpoint"]
STARTUP_TIMEOUT_SECONDS = 1800  # the first start downloads the models
SHUTDOWN_TIMEOUT_SECONDS = 30
# First-touch page faults in the KV cache can cost more than a step's attention. The cache is kept
# small enough for the first round to fill it, so later rounds have no such faults, as on a
# long-running server.
KV_CACHE_TOKENS_PER_CLIENT = 144


@dataclass(frozen=True)
class EngineHandle:
    """A handle for timing a running engine."""

    run_round: Callable[[Sequence[str], int, int], RoundMetrics]  # prompts, num_clients, max_tokens
    pid: int | None = None  # None if the engine runs in the benchmark's process
    url: str = ""  # the API base URL, if the engine is a server


@dataclass(frozen=True)
class EngineVariant:
    """A description of one engine's settings, and the function that starts it with them."""

    description: str
    start_engine: Callable[[], AbstractContextManager[EngineHandle]]


@contextmanager
def run_subprocess(
    command: Sequence[str | Path], *, use_pipes: bool = False
) -> Iterator[subprocess.Popen]:
    """Run `command` until the block exits. Append the end of its log to any BenchmarkError."""
    with TemporaryFile() as log_file:
        process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE if use_pipes else subprocess.DEVNULL,
            stdout=subprocess.PIPE if use_pipes else log_file,
            stderr=log_file,
            env=os.environ | NO_TELEMETRY_ENV,
        )
        try:
            yield process
        except BenchmarkError as error:
            log_file.seek(0)
            log_tail = log_file.read().decode(errors="replace").splitlines()[-5:]
            raise BenchmarkError("\n    ".join([str(error), *log_tail])) from error
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(SHUTDOWN_TIMEOUT_SECONDS)
            process.kill()
            process.communicate()


@contextmanager
def run_server(
    command: Sequence[str | Path], chat: bool, extra_body: dict[str, Any]
) -> Iterator[EngineHandle]:
    """Start a server on a free loopback port, and yield once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        host, port = listener.getsockname()
    url = f"http://{host}:{port}"
    with run_subprocess([*command, "--host", host, "--port", str(port)]) as process:
        _wait_until_healthy(process, url)
        generator = LoadGenerator(f"{url}/v1", chat, extra_body)
        yield EngineHandle(generator.run_round, process.pid, generator.url)


def _wait_until_healthy(process: subprocess.Popen, url: str) -> None:
    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    with httpx.Client(trust_env=False) as client:
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if client.get(f"{url}/health").is_success:
                    return
            time.sleep(0.2)
    raise BenchmarkError("The server did not start.")


def create_counterpoint_config(
    workload: Workload, weight_dtype: str, num_clients: int, extra_flags: Sequence[str] = ()
) -> EngineVariant:
    weights = "auto" if weight_dtype == workload.checkpoint_dtype else weight_dtype
    kv_cache_tokens = max(1024, KV_CACHE_TOKENS_PER_CLIENT * num_clients)
    flags = ["--weights", weights, "--kv-cache-tokens", str(kv_cache_tokens), *extra_flags]
    model_flags = ["--expert", workload.expert, "--amateur", workload.amateur]
    command = [*COUNTERPOINT_COMMAND, "serve", *model_flags, *flags]
    extra_body = {"contrastive": {"alpha": ALPHA, "amateur_weight": workload.amateur_weight}}
    start_engine = partial(run_server, command, workload.chat, extra_body)
    return EngineVariant(f"`{shlex.join(flags)}`", start_engine)


def create_transformers_config(workload: Workload) -> EngineVariant:
    @contextmanager
    def start_engine() -> Iterator[EngineHandle]:
        from benchmarks.baselines.plain_transformers import TransformersBaseline

        baseline = TransformersBaseline.from_workload(workload)
        try:
            # Refer to the models only through the closure, so that clearing `baseline` frees
            # them for the next engine even if the caller still holds the handle.
            yield EngineHandle(lambda *args: baseline.run_round(*args))
        finally:
            baseline = None
            gc.collect()

    return EngineVariant("float32, static batches", start_engine)
