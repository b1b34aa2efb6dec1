"""The feature overhead benchmark, against a real server with tiny models."""

import re

from benchmarks import feature_overhead
from tests.api.harness import run_server
from tests.api.long_context_models import create_long_context_models
from tests.text.samples import SMOL, get_hf_tokenizer


def test_every_feature_is_timed_with_equal_output_lengths(tmp_path, capsys):
    tokenizer = get_hf_tokenizer(SMOL)
    create_long_context_models(tokenizer)["expert"].save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    with run_server(
        "--expert", tmp_path, "--amateur", tmp_path, "--kv-cache-tokens", 4096
    ) as server:
        feature_overhead.main(["--url", f"{server.url}/v1", "--clients", "2", "--max-tokens", "4"])
        num_generated_tokens = server.get_metrics()["generation_tokens_total"]
    relative_changes = dict(
        re.findall(r"^(.+?) +[\d.]+ tokens/s .* (\S+%)$", capsys.readouterr().out, re.M)
    )
    assert list(relative_changes) == ["baseline", "JSON schema", "top-5 logprobs"]
    assert relative_changes["baseline"] == "+0.0%"
    # For each of 3 features, 2 clients run a warmup and then 3 rounds of 4 tokens.
    assert num_generated_tokens == 3 * 2 * (feature_overhead.WARMUP_TOKENS + 3 * 4)
