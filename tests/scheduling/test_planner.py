"""`BatchPlanner`'s block allocation, prefix caching and prefill chunk sizes."""

import pytest

from tests.scheduling.fake_engine import (
    TEMPLATE_PREFIX_IDS,
    FakeEngine,
    add_random_group,
    get_planned_groups,
)


@pytest.mark.parametrize("max_num_batched_tokens", [1, 7, 64])
@pytest.mark.parametrize("block_size", [1, 3, 8])
def test_no_block_is_leaked_or_wrongly_shared_and_every_group_finishes(
    block_size, max_num_batched_tokens
):
    num_preemptions = num_cache_hits = 0
    for seed in range(18):
        # The largest group has two sequences of 28 tokens in one pool, and fills the smallest pool.
        num_blocks = 2 * -(-28 // block_size) + seed // 6
        engine = FakeEngine(num_blocks, block_size, 2 + seed % 6, max_num_batched_tokens, seed)
        groups = []
        for _ in range(60):
            groups += [
                add_random_group(engine) for _ in range(engine.rng.choice([0, 0, 0, 0, 1, 2]))
            ]
            if engine.remaining_tokens and engine.rng.random() < 0.1:
                engine.remove_group(engine.rng.choice(list(engine.remaining_tokens)))
            engine.step()
        engine.run_to_completion()
        for pool in engine.pools.values():
            allocated_blocks = [pool.allocate_block() for _ in range(num_blocks)]
            assert sorted(allocated_blocks) == list(range(num_blocks))
        num_preemptions += engine.planner.num_preemptions
        num_cache_hits += sum(group.num_cached_tokens or 0 for group in groups)
    assert num_preemptions
    assert num_cache_hits


def test_a_group_that_does_not_fit_one_pool_allocates_nothing_in_the_other():
    engine = FakeEngine(num_blocks=4)
    engine.add_group([1], 2, extra_seqs=[("b", [1] * 9, 1)])
    waiting_group = engine.add_group([2], 2, extra_seqs=[("b", [2] * 5, 1)])
    engine.planner.plan_step()
    assert list(engine.planner.waiting) == [waiting_group]
    assert [pool.num_free_blocks for pool in engine.pools.values()] == [3, 1]


@pytest.mark.parametrize(
    ("length", "expected_cached_tokens"), [(3, 0), (4, 0), (5, 4), (8, 4), (9, 8)]
)
def test_a_repeated_prompt_reuses_its_full_blocks_but_computes_its_last_token(
    length, expected_cached_tokens
):
    engine = FakeEngine()
    engine.add_group(range(1, length + 1), 1)
    engine.run_to_completion()
    repeated_group = engine.add_group(range(1, length + 1), 1)
    engine.run_to_completion()
    assert repeated_group.num_cached_tokens == expected_cached_tokens


def get_cached_token_counts(prompts, salts="xxxx"):
    """Run `prompts` one at a time, and return the `num_cached_tokens` of each.

    `salts` has one character for each prompt, which is its cache salt.
    """
    engine, groups = FakeEngine(), []
    for prompt, salt in zip(prompts, salts, strict=False):
        groups.append(engine.add_group(prompt, 1, salt))
        engine.run_to_completion()
    return [group.num_cached_tokens for group in groups]


def test_a_partial_block_of_the_template_prefix_is_reused_only_with_the_same_salt():
    prompts = [[*TEMPLATE_PREFIX_IDS, token_id, token_id, token_id] for token_id in (10, 11, 12)]
    assert get_cached_token_counts(prompts, "xxy") == [0, 10, 0]


@pytest.mark.parametrize("prefix", [[], TEMPLATE_PREFIX_IDS])
def test_cache_hits_do_not_reveal_whether_a_guessed_token_is_correct(prefix):
    secret_prompt = [*prefix, 1, 2, 3, 4, 5]
    correct_guess_counts, wrong_guess_counts = (
        get_cached_token_counts([secret_prompt, [*prefix, guess, 9, 9, 9, 9]]) for guess in (1, 7)
    )
    assert correct_guess_counts == wrong_guess_counts


def test_computing_deferred_tokens_delays_no_decode_or_prefill():
    engine = FakeEngine(num_blocks=256, max_num_batched_tokens=12)
    decoding_groups = [
        engine.add_group([token_id], 60, extra_seqs=[("b", [token_id], 4)])
        for token_id in range(1, 7)
    ]
    engine.step()
    engine.add_group(range(10, 210), 1)
    for _ in range(50):
        plan = engine.step()
        assert plan.groups_to_sample == decoding_groups
        assert get_planned_groups(plan) != decoding_groups  # the prefill advances too


def test_the_prefill_of_a_term_gets_the_whole_budget_while_no_group_decodes():
    engine = FakeEngine(max_num_batched_tokens=48)
    engine.add_group([1], 1, extra_seqs=[("b", [2] * 200, 4)])
    assert [engine.step().chunks[0].end for _ in range(4)] == [48, 96, 144, 192]


def test_equal_blocks_after_different_prefixes_are_not_shared():
    engine = FakeEngine()
    engine.add_group([1] * 4 + [2] * 4 + [3], 1)
    engine.run_to_completion()
    other_group = engine.add_group([2] * 4 + [3], 1)
    engine.run_to_completion()
    assert other_group.num_cached_tokens == 0


def test_a_long_prefill_never_pauses_a_decoding_group():
    engine = FakeEngine(max_num_batched_tokens=16)
    decoding_group = engine.add_group([1], 100)
    engine.step()
    prefilling_group = engine.add_group(range(2, 102), 1)
    num_steps = 0
    while prefilling_group in engine.remaining_tokens:
        assert decoding_group in engine.step().groups_to_sample
        num_steps += 1
    assert num_steps >= 100 / 16


@pytest.mark.parametrize(
    ("num_decoding_groups", "expected_chunk_size"), [(0, 160), (1, 10), (7, 10)]
)
def test_a_prefill_gets_the_whole_budget_only_while_no_group_decodes(
    num_decoding_groups, expected_chunk_size
):
    engine = FakeEngine(num_blocks=128, max_num_batched_tokens=160)
    for token_id in range(num_decoding_groups):
        engine.add_group([token_id], 9)
        engine.step()
    engine.add_group(range(10, 210), 1)
    # While any group decodes, the budget is divided by 16, the default `prefill_budget_divisor`.
    assert [chunk.end for chunk in engine.step().chunks] == [expected_chunk_size]


def test_prefill_chunks_shrink_with_position_while_a_group_decodes():
    engine = FakeEngine(num_blocks=2048, max_num_batched_tokens=160)
    engine.add_group([1], 9)
    engine.step()
    prefilling_group = engine.add_group([2] * 5000, 1)
    engine.planner.plan_step()
    prefilling_group.expert_seq.num_computed_tokens = 4096
    # The chunk size of 160 / 16 is halved at 4096, the default `attention_breakeven_tokens`.
    assert [chunk.end for chunk in engine.planner.plan_step().chunks] == [4096 + 5]


def test_a_prefix_evicted_while_its_group_waits_is_recomputed():
    engine = FakeEngine(num_blocks=4, max_num_seqs=1)
    engine.add_group(range(9), 1)
    engine.run_to_completion()
    engine.add_group([9] * 16, 1)
    waiting_group = engine.add_group(range(9), 1)
    engine.run_to_completion()
    assert waiting_group.num_cached_tokens == 0
