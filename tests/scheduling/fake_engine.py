"""Drives a `BatchPlanner` without a scheduler or a model, and checks its invariants."""

import random
from collections import Counter

import pytest

from counterpoint.engine.protocol import EngineCoreRequest
from counterpoint.scheduling.block_pool import BlockPool
from counterpoint.scheduling.planner import BatchPlanner
from counterpoint.scheduling.sequence import Sequence
from counterpoint.scheduling.sequence_group import SequenceGroup

TEMPLATE_PREFIX_IDS = [0] * 10


def get_planned_groups(plan):
    return list(dict.fromkeys([*plan.groups_to_sample, *(chunk.group for chunk in plan.chunks)]))


class FakeEngine:
    """An engine with no model, which executes each `BatchPlan` on a dict as its KV cache.

    A KV slot stores the cache salt and the token prefix that a real key and value depend on.
    The models are "a" (the expert) and "b".
    """

    def __init__(
        self, num_blocks=64, block_size=4, max_num_seqs=8, max_num_batched_tokens=64, seed=0
    ):
        self.rng = random.Random(seed)
        self.num_blocks = num_blocks
        self.block_size = block_size
        self.max_num_batched_tokens = max_num_batched_tokens
        self.pools = {model: BlockPool(num_blocks, block_size) for model in "ab"}
        self.planner = BatchPlanner(max_num_seqs, max_num_batched_tokens, TEMPLATE_PREFIX_IDS)
        self.kv_cache = {}  # by (model, slot)
        self.salts = {}  # by sequence
        self.remaining_tokens = {}  # by unfinished group, in order of arrival

    def add_group(
        self, prompt, max_tokens, salt="", extra_seqs=(), api_request_id=None, beam_width=1
    ):
        """Each of `extra_seqs` is (model, prompt, max_deferred_tokens)."""
        seqs = [
            Sequence(model, self.pools[model], token_ids, salt, max_deferred_tokens)
            for model, token_ids, max_deferred_tokens in [("a", prompt, 1), *extra_seqs]
        ]
        group = SequenceGroup(
            EngineCoreRequest(0, (), max_tokens, api_request_id=api_request_id), seqs
        )
        group.beam_width = beam_width
        self.salts.update(dict.fromkeys(group.seqs, salt))
        self.remaining_tokens[group] = max_tokens
        self.planner.add_group(group)
        return group

    def remove_group(self, group):
        del self.remaining_tokens[group]
        self.planner.remove_group(group)

    def step(self):
        plan = self.planner.plan_step()
        for model, slot_pairs in plan.kv_copies.items():
            for source, target in slot_pairs:
                self.kv_cache[model, target] = self.kv_cache[model, source]
        self.assert_invariants()
        assert get_planned_groups(plan) or not self.remaining_tokens
        row_counts = Counter()
        for chunk in plan.chunks:
            assert chunk.seq.num_computed_tokens < chunk.end < len(chunk.seq.token_ids)
            seq, num_tokens = chunk.seq, chunk.end - chunk.seq.num_computed_tokens
            # Deferred tokens, which a non-expert sequence skipped in earlier decode steps, are
            # exempt from the token budget. A sequence has fewer than `2 * max_deferred_tokens`.
            is_expert = seq is chunk.group.expert_seq
            may_be_deferred = not is_expert and num_tokens < 2 * seq.max_deferred_tokens
            if not may_be_deferred:
                row_counts[seq.model] += num_tokens
            self.compute_tokens(chunk.seq, chunk.end)
        assert max(row_counts.values(), default=0) <= self.max_num_batched_tokens
        for group in plan.groups_to_sample:
            self.decode_token(group)
        for group in get_planned_groups(plan):
            for seq in group.seqs:
                seq.cache_full_blocks()
                seq.free_lookahead_blocks()
            if not self.remaining_tokens[group]:
                self.remove_group(group)
        self.assert_invariants()
        return plan

    def decode_token(self, group):
        assert all(
            seq.max_deferred_tokens is None or seq.num_uncomputed_tokens <= seq.max_deferred_tokens
            for seq in group.seqs
        )
        block_tables = [list(seq.block_table) for seq in group.seqs]
        num_draft_slots = self.rng.randrange(6)
        if not group.allocate_slots(num_draft_slots):
            assert [list(seq.block_table) for seq in group.seqs] == block_tables
            num_draft_slots = 0
        computed_seqs = [
            seq for seq in group.seqs if seq is group.expert_seq or self.rng.random() < 0.3
        ]
        for seq in computed_seqs:
            self.compute_tokens(seq, len(seq.token_ids))
            for kv_index in range(len(seq.token_ids), len(seq.token_ids) + num_draft_slots):
                self.kv_cache[seq.model, seq.get_slot(kv_index)] = "a rejected draft"
        token_id = self.rng.randrange(2)
        for seq in group.seqs:
            seq.token_ids.append(token_id)
        self.remaining_tokens[group] -= 1

    def compute_tokens(self, seq, end):
        for kv_index in range(seq.num_computed_tokens, end):
            self.kv_cache[seq.model, seq.get_slot(kv_index)] = self.get_expected_kv(seq, kv_index)
        seq.num_computed_tokens = end

    def get_expected_kv(self, seq, kv_index):
        return self.salts[seq], seq.token_ids[: kv_index + 1]

    def assert_invariants(self):
        running, waiting = self.planner.running, list(self.planner.waiting)
        assert Counter(running + waiting) == Counter(self.remaining_tokens.keys())
        assert (
            len(running) == 1
            or sum(group.beam_width for group in running) <= self.planner.max_num_seqs
        )
        groups_without_id = [
            group for group in running + waiting if group.request.api_request_id is None
        ]
        assert groups_without_id == [
            group for group in self.remaining_tokens if group.request.api_request_id is None
        ]
        # A waiting group holds blocks only if it is suspended, which requires an `api_request_id`.
        unsuspended_groups = [group for group in waiting if group.request.api_request_id is None]
        assert not any(
            seq.block_table or seq.num_computed_tokens
            for group in unsuspended_groups
            for seq in group.seqs
        )
        seqs = [seq for group in self.remaining_tokens for seq in group.seqs]
        for seq in seqs:
            for kv_index in range(seq.num_computed_tokens):
                expected_kv = self.get_expected_kv(seq, kv_index)
                assert self.kv_cache[seq.model, seq.get_slot(kv_index)] == expected_kv
        for pool in self.pools.values():
            pool_seqs = [seq for seq in seqs if seq.pool is pool]
            ref_counts = Counter(block for seq in pool_seqs for block in seq.block_table)
            assert pool.num_free_blocks == self.num_blocks - len(ref_counts)
            writable_blocks = [
                block
                for seq in pool_seqs
                for block in seq.block_table[seq.num_computed_tokens // self.block_size :]
            ]
            assert all(ref_counts[block] == 1 for block in writable_blocks)

    def run_to_completion(self):
        for _ in range(5000):
            if not self.remaining_tokens:
                return
            self.step()
        pytest.fail("Some groups are unfinished after 5000 steps.")


def add_random_group(engine, **group_options):
    rng = engine.rng
    prompt = [0] * rng.randrange(12) + rng.choices([0, 1], k=rng.randint(1, 6))
    extra_seqs = [
        (model, rng.choice([prompt, prompt[-1:]]), rng.choice([1, 4, None]))
        for model in rng.choice(["", "b", "b", "ab"])
    ]
    return engine.add_group(
        prompt, rng.randint(1, 12), rng.choice(["", "", "key"]), extra_seqs, **group_options
    )
