"""`counterpoint serve` raises the open-file limit, and logs when it is reached."""

import resource
import socket
import sys
from contextlib import ExitStack
from threading import Timer
from urllib.parse import urlsplit

import httpx
import pytest

from tests.api.harness import TIMEOUT_SECONDS, save_model
from tests.cli.process import read_until, start_server_process
from tests.text.samples import create_llama_tokenizer


@pytest.mark.skipif(sys.platform != "linux", reason="prlimit exists only on Linux")
def test_the_soft_limit_is_raised_and_exhaustion_is_logged(tmp_path):
    save_model(tmp_path, create_llama_tokenizer(), "llama", seed=0)
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit - 1, hard_limit))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft_limit, hard_limit))
        process, url = stack.enter_context(
            start_server_process("--expert", tmp_path, "--amateur", "none")
        )
        read_until(process, "curl")  # the server prints a curl example once it is ready
        assert resource.prlimit(process.pid, resource.RLIMIT_NOFILE) == (hard_limit, hard_limit)

        httpx.get(f"{url}/health", timeout=TIMEOUT_SECONDS).raise_for_status()
        resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (64, 64))
        watchdog = Timer(TIMEOUT_SECONDS, process.kill)
        watchdog.start()
        stack.callback(watchdog.cancel)
        with ExitStack() as connections:
            for _ in range(80):
                address = "127.0.0.1", urlsplit(url).port
                connections.enter_context(socket.create_connection(address, TIMEOUT_SECONDS))
            assert "limit is 64" in read_until(process, "Cannot accept connections")
