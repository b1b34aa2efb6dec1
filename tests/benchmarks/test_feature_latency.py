"""The feature latency benchmark: its lower bounds, its stall metric, and a run on tiny models."""

from itertools import accumulate

import pytest

from benchmarks.feature_latency import cases
from benchmarks.feature_latency.prefill_stall import PrefillStall
from benchmarks.feature_latency.timing import CaseResult, RequestUsage, create_http_client, run_case
from benchmarks.roofline import Roofline
from tests.api.harness import run_server
from tests.api.long_context_models import create_long_context_models
from tests.text.samples import SMOL, get_hf_tokenizer


def test_min_seconds_is_memory_bound_for_one_client_and_compute_bound_for_many():
    roofline_args = {
        "roofline": Roofline(1e9, 1e10),
        "num_parameters": 10**6,
        "weight_bytes": 2 * 10**6,
    }
    usage = RequestUsage(
        num_prompt_tokens=100, num_output_tokens=50, num_decode_steps=50, num_expert_seqs=1
    )
    # Computing one token takes 0.2 ms, and reading the weights takes 2 ms.
    assert CaseResult(1, [[usage]]).compute_min_seconds(**roofline_args) == pytest.approx(
        0.02 + 0.1
    )
    assert CaseResult(1, [[usage]] * 40).compute_min_seconds(**roofline_args) == pytest.approx(
        40 * 150 * 0.0002
    )


def test_stall_slowdown_is_relative_to_the_interpolated_latency():
    # The inter-token latency is 1 s before the prefill and 2 s after it. The 6 s interval starts
    # a quarter of the way through the prefill, where the interpolated latency is 1.25 s.
    token_times = list(accumulate([0, 1, 1, 1, 2, 6, 2, 2, 2]))
    stall = PrefillStall.from_token_times([token_times], prefill_start=3, prefill_end=11)
    assert (stall.latency_before, stall.latency_after, stall.max_latency) == (1, 2, 6)
    assert stall.slowdowns == pytest.approx([2 / 1, 6 / 1.25])


def test_every_case_succeeds_and_reports_its_token_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(cases, "NEW_TOKENS", 8)
    monkeypatch.setattr(cases, "CONCURRENCY_LEVELS", (4,))
    monkeypatch.setattr(cases, "PROMPT_LENGTHS", (10, 100))
    tokenizer = get_hf_tokenizer(SMOL)
    create_long_context_models(tokenizer, max_model_len=4096)["expert"].save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    flags = "--expert", tmp_path, "--amateur", tmp_path, "--kv-cache-tokens", 4096
    with run_server(*flags) as server, create_http_client(f"{server.url}/v1") as http:
        prompts = cases.PromptSource(tokenizer.encode)
        results = {case.name: run_case(http, case) for case in cases.build_cases(prompts)}
    assert results["Chat, plain"].usages_by_client == results["Chat, streamed"].usages_by_client
    assert results["`n` 4, sampling"].num_output_tokens == 3 * 4 * 8  # requests * n * NEW_TOKENS
    assert results["Scoring 100"].num_prompt_tokens == 100
    assert results["Scoring 100"].num_output_tokens == 0
    # Cached tokens are not counted, which leaves each client's own 30 tokens and a partial block.
    assert results["16 clients, 1,000 shared"].num_prompt_tokens < 16 * (30 + 16)
