"""The forward pass latency that speculative decoding records.

The clock is fake: it advances only in `verify_trees`, by 7 seconds per call.
"""

import time

import pytest

from counterpoint.models.causal_lm import CausalLM
from counterpoint.spec_decode.verifier import TreeVerifier
from tests.engine.engine_helpers import (
    FixedLatencyModel,
    create_contrastive_request,
    create_engine,
    run_to_completion,
)


@pytest.mark.parametrize(("is_on_host", "expected_seconds"), [(True, 0), (False, 7)])
def test_verification_time_counts_toward_forward_pass_latency_unless_on_host(
    monkeypatch, is_on_host, expected_seconds
):
    monkeypatch.setattr(CausalLM, "is_on_host", is_on_host)
    engine, _ = create_engine(draft_strategy="amateur_tree")
    verify_trees = TreeVerifier.verify_trees
    wait_seconds = []
    recorded_seconds = set()

    def verify_trees_with_wait(*arguments):
        wait_seconds.append(7)
        return verify_trees(*arguments)

    monkeypatch.setattr(TreeVerifier, "verify_trees", verify_trees_with_wait)
    monkeypatch.setattr(
        FixedLatencyModel,
        "record_pass",
        lambda _, num_tokens, seconds: recorded_seconds.add(seconds),
    )
    with monkeypatch.context() as patch:
        patch.setattr(time, "perf_counter", lambda: sum(wait_seconds))
        run_to_completion(engine, [create_contrastive_request(0, [5, 6], 8)])
    assert max(recorded_seconds) == expected_seconds
