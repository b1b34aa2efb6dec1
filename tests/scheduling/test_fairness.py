"""API requests share the batch, KV cache and prefill budget, however many choices each one has.

Each choice is a `SequenceGroup`, and the groups of one API request have the same `api_request_id`.
"""

from collections import Counter
from unittest import mock

import pytest

from counterpoint.scheduling.sequence_group import SequenceGroup
from tests.scheduling.fake_engine import FakeEngine, add_random_group, get_planned_groups


def add_request(engine, api_request_id, num_groups, max_tokens, prompt_length=2, **group_options):
    prompts = ([1000 * api_request_id + index] * prompt_length for index in range(num_groups))
    return [
        engine.add_group(prompt, max_tokens, api_request_id=api_request_id, **group_options)
        for prompt in prompts
    ]


def count_steps_until_sampled(engine, group):
    """Step `engine` until `group` samples. Return the step count, or 200 if it never samples."""
    return next((count for count in range(1, 200) if group in engine.step().groups_to_sample), 200)


def count_running_groups(engine):
    return Counter(group.request.api_request_id for group in engine.planner.running)


@pytest.mark.parametrize("num_groups", [8, 72])
@pytest.mark.parametrize("beam_width", [1, 5])
def test_a_short_request_starts_in_one_step_in_a_full_batch_without_preemption(
    num_groups, beam_width
):
    engine = FakeEngine(num_blocks=512)
    large_request_groups = add_request(engine, 1, num_groups, 50)
    engine.step()
    short_group = engine.add_group([7, 7], 3, api_request_id=2, beam_width=beam_width)
    assert count_steps_until_sampled(engine, short_group) == 1
    plans = [engine.step() for _ in range(3)]
    assert plans[-1].groups_to_sample == large_request_groups[:8]
    assert not any(plan.chunks or plan.num_preemptions for plan in plans)


def test_a_short_request_starts_in_one_step_in_a_full_kv_cache():
    engine = FakeEngine(num_blocks=16, max_num_seqs=64)
    add_request(engine, 1, 8, 40, prompt_length=7)
    engine.step()
    assert engine.pools["a"].num_free_blocks == 0
    short_group = engine.add_group([7] * 4, 10, api_request_id=2)
    assert all(short_group in engine.step().groups_to_sample for _ in range(10))
    engine.run_to_completion()


@pytest.mark.parametrize("num_groups", [1, 20])
def test_a_short_request_does_not_wait_for_the_long_prompts_of_another(num_groups):
    engine = FakeEngine(num_blocks=2048, max_num_batched_tokens=16)
    [long_group, *_] = add_request(engine, 1, num_groups, 5, prompt_length=300)
    engine.step()
    assert count_steps_until_sampled(engine, engine.add_group([7] * 17, 1, api_request_id=2)) == 2
    # The long prompt gets the whole token budget in the first step, and half in the next two.
    assert long_group.expert_seq.num_computed_tokens == 16 + 8 + 8


@pytest.mark.parametrize("seed", range(12))
def test_short_requests_start_within_three_steps_beside_a_random_large_request(seed):
    engine = FakeEngine(num_blocks=(40, 100, 400)[seed % 3], max_num_batched_tokens=64, seed=seed)
    rng = engine.rng
    num_groups, max_tokens = rng.choice([8, 24, 72]), rng.choice([1, 10, 40])
    add_request(engine, 1, num_groups, max_tokens, prompt_length=rng.choice([2, 20, 100]))
    for api_request_id in range(2, 8):
        for _ in range(rng.randint(1, 3)):
            engine.step()
        [short_group] = add_request(engine, api_request_id, 1, 1, prompt_length=rng.randint(1, 4))
        assert count_steps_until_sampled(engine, short_group) <= 3


def test_prompts_of_equal_length_are_prefilled_sequentially():
    engine = FakeEngine(num_blocks=256, max_num_batched_tokens=16)
    first_group, _ = engine.add_group([1] * 49, 1), engine.add_group([2] * 49, 1)
    assert count_steps_until_sampled(engine, first_group) == 3


def test_large_requests_converge_to_equal_shares_and_then_keep_their_running_groups():
    engine = FakeEngine(num_blocks=512, max_num_seqs=8, max_num_batched_tokens=256)
    for api_request_id in 1, 2, 3:
        add_request(engine, api_request_id, 8, 60)
        for _ in range(5):
            plan = engine.step()
    assert sorted(count_running_groups(engine).values()) == [2, 3, 3]
    assert all(engine.step().groups_to_sample == plan.groups_to_sample for _ in range(30))


def test_a_group_that_needs_the_whole_kv_cache_starts_before_a_large_request_finishes():
    engine = FakeEngine(num_blocks=16)
    add_request(engine, 1, 30, 5)
    engine.step()
    assert count_steps_until_sampled(engine, engine.add_group([7] * 62, 2, api_request_id=2)) <= 5


def test_a_large_request_finishes_under_a_continuous_overload_of_short_ones():
    engine = FakeEngine(num_blocks=256, max_num_seqs=4)
    large_request_groups = add_request(engine, 1, 10, 4)
    for _ in range(80):
        while len(engine.remaining_tokens) < 30:
            engine.add_group([7], 2)
        engine.step()
    assert not engine.remaining_tokens.keys() & large_request_groups


@pytest.mark.parametrize("seed", range(24))
def test_random_requests_all_finish_and_no_group_is_readmitted_in_the_step_that_preempts_it(seed):
    # The largest group needs 14 blocks of one pool.
    num_blocks, max_num_batched_tokens = (14, 20, 40, 200)[seed % 4], (1, 7, 64)[seed % 3]
    engine = FakeEngine(num_blocks, 4, 2 + seed % 7, max_num_batched_tokens, seed)
    rng, plan_step = engine.rng, engine.planner.plan_step

    def plan_step_with_checks():
        running_groups = list(engine.planner.running)
        with mock.patch.object(
            SequenceGroup, "free_blocks", autospec=True, side_effect=SequenceGroup.free_blocks
        ) as free_blocks:
            plan = plan_step()
        freed_groups = {call.args[0] for call in free_blocks.call_args_list}
        planned_groups = get_planned_groups(plan)
        assert freed_groups.isdisjoint(planned_groups)
        assert {*plan.admitted_groups, *planned_groups} <= set(engine.planner.running)
        assert not running_groups or running_groups[0] is engine.planner.running[0]
        return plan

    engine.planner.plan_step = plan_step_with_checks
    for api_request_id in range(50):
        beam_width = rng.choice([1, 1, 1, 3])
        for _ in range(rng.choice([0, 0, 0, 0, 0, 0, 1, 1, 2, 6])):
            add_random_group(engine, api_request_id=api_request_id, beam_width=beam_width)
        if engine.remaining_tokens and rng.random() < 0.2:
            engine.remove_group(rng.choice(list(engine.remaining_tokens)))
        engine.step()
    engine.run_to_completion()
    assert [pool.num_free_blocks for pool in engine.pools.values()] == [num_blocks, num_blocks]
