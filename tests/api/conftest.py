"""The servers that the whole suite shares."""

import pytest

from tests.api.harness import Oracle, run_server, save_model
from tests.api.long_context_models import create_long_context_models
from tests.text.samples import SMOL, create_llama_tokenizer, get_hf_tokenizer


@pytest.fixture(scope="session")
def models_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="session")
def oracle(models_directory):
    tokenizer = get_hf_tokenizer(SMOL)
    expert = save_model(models_directory / "expert", tokenizer, "llama", seed=0)
    return Oracle(
        tokenizer, expert, save_model(models_directory / "amateur", tokenizer, "gpt2", seed=1)
    )


@pytest.fixture(scope="session")
def shared_contrastive_server(models_directory, oracle):
    models = "--expert", models_directory / "expert", "--amateur", models_directory / "amateur"
    with run_server(*models, "--served-name", "tiny/pair", "--kv-cache-tokens", 8192) as server:
        yield server


@pytest.fixture(scope="session")
def shared_expert_only_server(models_directory):
    tokenizer = create_llama_tokenizer(chat_template=None, bos_token=None, add_bos_token=False)
    save_model(models_directory / "expert_only", tokenizer, "llama", seed=2)
    limit_flags = "--max-batch", 2, "--max-queue", 2, "--kv-cache-tokens", 96
    with run_server(
        "--expert", models_directory / "expert_only", "--amateur", "none", *limit_flags
    ) as server:
        yield server


@pytest.fixture(scope="session")
def shared_long_context_server(models_directory, oracle):
    for name, model in create_long_context_models(oracle.tokenizer).items():
        model.save_pretrained(models_directory / "long" / name)
        oracle.tokenizer.save_pretrained(models_directory / "long" / name)
    flags = (
        "--expert",
        models_directory / "long/expert",
        "--amateur",
        models_directory / "long/amateur",
    )
    with run_server(
        *flags, "--aux", f"tuned={models_directory}/long/tuned", "--kv-cache-tokens", 8192
    ) as server:
        yield server


def _yield_then_assert_healthy(server):
    yield server
    assert server.http.get("/health").status_code == 200
    server.wait_until_idle()


@pytest.fixture
def contrastive_server(shared_contrastive_server):
    """A server whose two models use SmolLM2's tokenizer. A test must leave it healthy and idle."""
    yield from _yield_then_assert_healthy(shared_contrastive_server)


@pytest.fixture
def expert_only_server(shared_expert_only_server):
    """A server with small limits, SentencePiece, and no amateur, chat template or BOS token."""
    yield from _yield_then_assert_healthy(shared_expert_only_server)


@pytest.fixture
def long_context_server(shared_long_context_server):
    """A server with a context long enough for tools, and a third model named `tuned`."""
    yield from _yield_then_assert_healthy(shared_long_context_server)
