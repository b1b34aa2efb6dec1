"""Fixtures for the soak tests."""

from functools import partial

import pytest

from tests.api.harness import save_model
from tests.soak.server_process import run_server_process
from tests.text.samples import create_llama_tokenizer


@pytest.fixture(scope="session")
def start_server(tmp_path_factory):
    """A function that serves two tiny models with extra flags. Logs go to a temporary directory."""
    directory = tmp_path_factory.mktemp("models")
    expert, amateur = directory / "expert", directory / "amateur"
    save_checkpoint = partial(
        save_model, tokenizer=create_llama_tokenizer(), max_position_embeddings=1024
    )
    save_checkpoint(expert, variant="llama", seed=0)
    save_checkpoint(amateur, variant="gpt2", seed=1)
    base_flags = "--expert", expert, "--amateur", amateur, "--log-level=warning"

    def start_with_flags(*flags):
        log_path = tmp_path_factory.mktemp("server") / "log"
        return run_server_process(log_path, *base_flags, *flags)

    return start_with_flags
