"""Tiny models, for checks that start real servers."""

import pytest

from tests.api.harness import save_model
from tests.text.samples import create_llama_tokenizer


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """The checkpoint directory of each role."""
    directory = tmp_path_factory.mktemp("models")
    for seed, role in enumerate(["expert", "amateur"]):
        save_model(directory / role, create_llama_tokenizer(), "llama", seed)
    return {role: str(directory / role) for role in ("expert", "amateur")}
