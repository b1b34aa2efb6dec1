"""No model runs more than `max_num_batched_tokens + max_num_seqs` rows (input tokens) in a step.

The docstring of `counterpoint.scheduling.planner` lists the exceptions.
"""

import random
from collections import Counter

import pytest

from counterpoint.engine.protocol import EngineCoreRequest
from counterpoint.scheduling.block_pool import BlockPool
from counterpoint.scheduling.planner import BatchPlanner
from counterpoint.scheduling.sequence import Sequence
from counterpoint.scheduling.sequence_group import SequenceGroup


def create_group(pools, token_id, prompt_lengths, beam_width=1):
    """`prompt_lengths` holds (model, length) pairs: the expert's, then one for each score term."""
    seqs = (
        Sequence(model, pools[model], [token_id] * length, "", 16 if index else 1)
        for index, (model, length) in enumerate(prompt_lengths)
    )
    group = SequenceGroup(EngineCoreRequest(0, (), 1), seqs)
    group.beam_width = beam_width
    return group


def run_step(planner):
    """Run a step without deferring any term. Return the plan and the row counts by model."""
    plan, row_counts = planner.plan_step(), Counter()
    for chunk in plan.chunks:
        row_counts[chunk.seq.model] += chunk.end - chunk.seq.num_computed_tokens
        chunk.seq.num_computed_tokens = chunk.end
    for group in plan.groups_to_sample:
        for seq in group.seqs:
            row_counts[seq.model] += seq.num_uncomputed_tokens - 1 + group.beam_width
            seq.num_computed_tokens = len(seq.token_ids)
            seq.token_ids.append(0)
    return plan, row_counts


@pytest.fixture
def pools():
    return {model: BlockPool(4096, 16) for model in "ab"}


def test_terms_on_one_model_share_its_budget_and_another_model_has_its_own(pools):
    planner = BatchPlanner(64, 2048)
    planner.add_group(create_group(pools, 1, [("a", 3000)] * 5 + [("b", 3000)]))
    assert run_step(planner)[1] == {"a": 2048, "b": 2048}


@pytest.mark.parametrize("seed", range(12))
def test_rows_stay_within_the_limit_and_every_group_finishes(pools, seed):
    rng = random.Random(seed)
    max_num_seqs, max_num_batched_tokens = rng.choice([4, 32]), rng.choice([24, 64])
    planner = BatchPlanner(
        max_num_seqs, max_num_batched_tokens, prefill_budget_divisor=rng.choice([1, 16])
    )
    remaining_tokens = {}
    for token_id in range(60):
        models = ["a", *rng.choices("aab", k=rng.randint(0, 5))]
        lengths = [(model, rng.choice([1, 1, 2, 16, 90])) for model in models]
        group = create_group(pools, token_id, lengths, beam_width=rng.choice([1, 1, 1, 4]))
        planner.add_group(group)
        remaining_tokens[group] = rng.randint(1, 30)
    while remaining_tokens:
        plan, row_counts = run_step(planner)
        assert 0 < max(row_counts.values()) <= max_num_batched_tokens + max_num_seqs
        for group in plan.groups_to_sample:
            remaining_tokens[group] -= 1
            if not remaining_tokens[group]:
                del remaining_tokens[group]
                planner.remove_group(group)


def test_a_group_with_more_decode_rows_than_the_limit_runs_alone(pools):
    planner = BatchPlanner(2, 2)
    wide_group = create_group(pools, 1, [("a", 2)] * 5)
    narrow_group = create_group(pools, 2, [("a", 2)])
    planner.add_group(wide_group)
    planner.add_group(narrow_group)
    sampled_groups = [run_step(planner)[0].groups_to_sample for _ in range(6)]
    assert sampled_groups == [[]] * 4 + [[wide_group]] * 2
