"""`counterpoint serve` as a subprocess on loopback."""

import asyncio
import os
import re
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from threading import Thread

import aiohttp

from benchmarks.gpu_check.client import Client

STARTUP_TIMEOUT_SECONDS = 400
SHUTDOWN_TIMEOUT_SECONDS = 10
# Matches the access log lines that are not printed: status 200, or 499 (the client disconnected).
ACCESS_LOG_PATTERN = re.compile(r"\b(GET|POST) /\S* (200|499)\b")


@asynccontextmanager
async def start_server(
    checkpoint_directory: Path, flags: Sequence[str], environment: Mapping[str, str]
) -> AsyncIterator[Client]:
    """Yield a client once the server is ready. Its log is copied to standard output."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [sys.executable, "-m", "counterpoint", "serve"]
    for role in "expert", "amateur":
        command += [f"--{role}", str(checkpoint_directory / role)]
    process = subprocess.Popen(
        [*command, "--host", "127.0.0.1", "--port", str(port), *flags],
        env={**os.environ, "HF_HUB_OFFLINE": "1", "TQDM_DISABLE": "1", **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    log_thread = Thread(target=_print_log, args=(process.stdout,), daemon=True)
    log_thread.start()
    try:
        async with aiohttp.ClientSession(
            f"http://127.0.0.1:{port}",
            connector=aiohttp.TCPConnector(limit=0),
            headers={"Content-Type": "application/json"},
        ) as session:
            async with asyncio.timeout(STARTUP_TIMEOUT_SECONDS):
                await _wait_until_ready(process, session)
            yield Client(session)
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(SHUTDOWN_TIMEOUT_SECONDS)
        process.kill()
        process.wait(SHUTDOWN_TIMEOUT_SECONDS)
        # The pipe closes when the engine's process has exited too, and released its GPU memory.
        log_thread.join(SHUTDOWN_TIMEOUT_SECONDS)


async def _wait_until_ready(process: subprocess.Popen[str], session: aiohttp.ClientSession) -> None:
    while process.poll() is None:
        with suppress(aiohttp.ClientError):
            async with session.get("/ready") as response:
                if response.ok:
                    return
        await asyncio.sleep(0.2)
    raise RuntimeError(f"The server exited with status {process.returncode} during startup.")


def _print_log(lines: Iterable[str]) -> None:
    for line in lines:
        if line.strip() and not ACCESS_LOG_PATTERN.search(line):
            print(f"  [server] {line}", end="", flush=True)
