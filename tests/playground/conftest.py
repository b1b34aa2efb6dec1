"""Fixtures for the playground tests: a server that requires an API key, and its oracle."""

import pytest

from tests.api.harness import Oracle, run_server, save_model
from tests.playground.expected import API_KEY
from tests.text.samples import create_llama_tokenizer


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("playground")


@pytest.fixture(scope="session")
def oracle(model_directory):
    tokenizer = create_llama_tokenizer()
    expert = save_model(model_directory / "expert", tokenizer, "llama", seed=0)
    return Oracle(
        tokenizer, expert, save_model(model_directory / "amateur", tokenizer, "gpt2", seed=1)
    )


@pytest.fixture(scope="session")
def model_flags(model_directory, oracle):
    """The flags that load the expert and the amateur."""
    flags = [
        "--expert",
        str(model_directory / "expert"),
        "--amateur",
        str(model_directory / "amateur"),
    ]
    return [*flags, "--kv-cache-tokens", "1024", "--speculation", "off"]


@pytest.fixture(scope="session")
def server(model_flags):
    with run_server(
        *model_flags, "--api-key", API_KEY, "--served-name", "tiny/<i>pair</i>"
    ) as server:
        yield server
