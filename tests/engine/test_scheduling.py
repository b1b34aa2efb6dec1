"""The scheduler bounds the tokens of a forward pass, and its decisions change no output."""

import random
from dataclasses import replace
from unittest import mock

import pytest

from counterpoint.engine.protocol import EXPERT, BeamSearchParams, ScoreTerm
from counterpoint.models.causal_lm import CausalLM
from tests.engine.engine_helpers import (
    create_contrastive_request,
    create_engine,
    create_random_requests,
    run_to_completion,
)


def test_no_forward_pass_exceeds_the_row_limit_with_terms_and_beams():
    engine, _ = create_engine(max_num_seqs=8, max_num_batched_tokens=16)
    requests = []
    for request_id in range(6):
        request = create_contrastive_request(request_id, range(3 + request_id, 43 + request_id), 6)
        terms = tuple(ScoreTerm(EXPERT, request.prompt[start:], 0.1) for start in (5, 10, 25, 30))
        beams = BeamSearchParams(request_id, 3) if request_id % 2 else None
        requests.append(replace(request, terms=terms, beams=beams))
    with mock.patch.object(
        CausalLM, "forward", autospec=True, side_effect=CausalLM.forward
    ) as forward:
        run_to_completion(engine, requests)
    row_counts = [
        sum(len(seq_input.token_ids) for seq_input in call.args[1])
        for call in forward.call_args_list
    ]
    assert max(row_counts) <= 16 + 8  # max_num_batched_tokens + max_num_seqs


@pytest.mark.parametrize("kv_cache_tokens", [160, 2048])
def test_suspension_and_preemption_for_later_requests_leave_outputs_unchanged(kv_cache_tokens):
    requests = create_random_requests(random.Random(0), 16, sampled=True)
    for request_id in 1, 2:
        requests[request_id] = replace(
            create_contrastive_request(request_id, [4, request_id], 20),
            beams=BeamSearchParams(request_id, 2),
        )
    expected = run_to_completion(create_engine()[0], requests)

    engine, _ = create_engine(
        draft_strategy="amateur_tree", max_num_seqs=6, kv_cache_tokens=kv_cache_tokens, block_size=4
    )
    late_requests, suspended_groups = requests[8:], set()

    def add_late_request(step):
        suspended_groups.update(
            group for group in engine.scheduler.planner.waiting if group.expert_seq.block_table
        )
        if step % 2 and late_requests:
            engine.add_requests([late_requests.pop()])

    grouped_requests = [replace(request, api_request_id=0) for request in requests[:8]]
    assert run_to_completion(engine, grouped_requests, add_late_request) == expected[:8]
    assert engine.scheduler.planner.num_preemptions if kv_cache_tokens == 160 else suspended_groups
