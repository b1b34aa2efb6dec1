"""Tests of unmodified third-party clients with a real chat model. Run by `make test-clients`."""

import os

import pytest

os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    LANGSMITH_TRACING="false",
    LITELLM_LOCAL_MODEL_COST_MAP="True",
)


@pytest.fixture(scope="session")
def server():
    """A server with the smallest chat model as both expert and amateur."""
    from tests.api.harness import run_server
    from tests.text.samples import SMOL

    size_flags = "--max-model-len", 1024, "--kv-cache-tokens", 4096
    with run_server("--expert", SMOL, "--amateur", SMOL, *size_flags) as server:
        yield server
