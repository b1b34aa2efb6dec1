"""Decides which sequence groups run in a step, allocates their blocks, and sizes prefill chunks.

A step runs at most `max_num_batched_tokens + max_num_seqs` rows on each model, counting every term
and beam. The exceptions are draft tokens, the deferred tokens of a decoding group (fewer than
`2 * max_deferred_tokens` for each sequence), and a group whose `num_decode_rows` reaches the limit,
which runs alone.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from counterpoint.scheduling.block_pool import get_common_prefix_length
from counterpoint.scheduling.fair_queue import FairQueue
from counterpoint.scheduling.output import KVCopies
from counterpoint.scheduling.sequence import Sequence
from counterpoint.scheduling.sequence_group import SequenceGroup


class PlannedChunk(NamedTuple):
    """A prefill chunk that computes `seq` up to `end`, which precedes its last token."""

    group: SequenceGroup
    seq: Sequence
    end: int


@dataclass(slots=True)
class BatchPlan:
    kv_copies: KVCopies = field(default_factory=dict)
    chunks: list[PlannedChunk] = field(default_factory=list)
    groups_to_sample: list[SequenceGroup] = field(default_factory=list)  # after the chunks
    admitted_groups: list[SequenceGroup] = field(default_factory=list)  # first admissions only
    num_preemptions: int = 0


@dataclass(slots=True)
class _StepState:
    """The working state of one `plan_step` call."""

    plan: BatchPlan = field(default_factory=BatchPlan)
    token_budget: int = 0  # prefill tokens for each model
    token_counts: Counter[str] = field(default_factory=Counter)  # prefill tokens, by model
    prefill_groups: list[SequenceGroup] = field(default_factory=list)
    # The groups that are still in prefill after this step.
    incomplete_groups: set[SequenceGroup] = field(default_factory=set)
    requeued_groups: set[SequenceGroup] = field(default_factory=set)  # suspended or preempted


class BatchPlanner:
    """Shares the batch between API requests, in the order of `FairQueue`.

    A request with more than its share of a full batch has its newest groups suspended: they wait
    again, but keep their blocks. When blocks run out, groups are preempted and free them: first the
    suspended groups, then those of the request with the most running sequences, then the newest
    group. The oldest running group is never suspended or preempted, which guarantees progress. A
    preempted group is not readmitted in the same step.

    While any group decodes, each prefilling group adds `max_num_batched_tokens /
    prefill_budget_divisor` to the step's token budget. That amount falls with the prompt position,
    and is halved at `attention_breakeven_tokens`, where attention costs as much as linear layers.
    """

    def __init__(
        self,
        max_num_seqs: int,
        max_num_batched_tokens: int,
        template_prefix_ids: tuple[int, ...] = (),
        *,
        prefill_budget_divisor: int = 16,
        attention_breakeven_tokens: int = 4096,
    ) -> None:
        self._queue = FairQueue()
        self.waiting = self._queue.waiting  # includes the suspended groups
        self.running = self._queue.running
        self._suspended_groups: dict[SequenceGroup, None] = {}  # in order of suspension
        self.num_preemptions = 0
        self.max_num_seqs = max_num_seqs
        self._max_num_batched_tokens = max_num_batched_tokens
        self._max_rows = max_num_seqs + max_num_batched_tokens
        # The remainder of `_max_rows` is reserved for prefill.
        self._max_decode_rows = max_num_seqs + max_num_batched_tokens // 2
        self._prefill_budget_divisor = prefill_budget_divisor
        self._attention_breakeven_tokens = attention_breakeven_tokens
        # The tokens that start every chat prompt. Only they can match part of a cached block:
        # otherwise a client could use cache hits to recover another's prompt one token at a time.
        self._template_prefix_ids = template_prefix_ids

    def add_group(self, group: SequenceGroup) -> None:
        self._queue.add_group(group)

    def remove_group(self, group: SequenceGroup) -> None:
        self._queue.remove_group(group)
        self._suspended_groups.pop(group, None)
        group.free_blocks()

    def plan_step(self) -> BatchPlan:
        step = _StepState()
        self._schedule_running(step)
        step.token_budget = self._compute_token_budget(step.prefill_groups)
        self._schedule_prefills(step)
        while (group := self._queue.get_next_group()) and self._admit_group(step, group):
            self._schedule_chunks(step, group, self._get_token_limit(step))
        return self._finish_plan(step)

    def _schedule_running(self, step: _StepState) -> None:
        """Allocate blocks for the running groups, and collect those that need prefill."""
        # The hot path: most groups need neither a block nor more than one row for each sequence.
        pending_groups = {
            group: None
            for group in self.running
            for seq in group.seqs
            if (not seq.is_draft_only and len(seq.token_ids) - seq.num_computed_tokens > 1)
            or len(seq.token_ids) > len(seq.block_table) * seq.pool.block_size
        }
        for group in pending_groups:
            while group not in step.requeued_groups and not group.allocate_slots():
                victim = next(reversed(self._suspended_groups), None)
                self._preempt_group(
                    step, victim or self._queue.find_eviction_victim() or self.running[-1]
                )
        for group in pending_groups:
            if group in step.requeued_groups:
                continue
            if group.is_decoding and group.beam_width == 1 and not group.find_prefilling_seq():
                # Deferred tokens do not count against the budget, so they never delay sampling.
                for seq in group.seqs:
                    if seq.needs_prefill:
                        step.plan.chunks.append(PlannedChunk(group, seq, len(seq.token_ids) - 1))
            elif group.count_prefill_tokens():
                step.prefill_groups.append(group)

    def _compute_token_budget(self, prefill_groups: list[SequenceGroup]) -> int:
        """Return the prefill token budget, which is `max_num_batched_tokens` if no group decodes.

        Otherwise it is the total prefill weight times `max_num_batched_tokens /
        prefill_budget_divisor`, and at most `max_num_batched_tokens`. A waiting group that can be
        admitted has weight 1. A prefilling group's weight falls from 1 as its context grows.
        """
        if len(prefill_groups) == len(self.running):
            return self._max_num_batched_tokens
        breakeven, divisor = self._attention_breakeven_tokens, self._prefill_budget_divisor
        seqs = [group.find_prefilling_seq() or group.expert_seq for group in prefill_groups]
        total_prefill_weight = sum(
            breakeven / (breakeven + seq.num_computed_tokens) for seq in seqs
        )
        total_prefill_weight += min(len(self.waiting), self.max_num_seqs - len(self.running))
        total_prefill_weight = min(total_prefill_weight or 1, divisor)
        return max(1, round(self._max_num_batched_tokens * total_prefill_weight / divisor))

    def _get_token_limit(self, step: _StepState) -> int:
        """Return how many prefill tokens each model may run, in addition to the decode rows."""
        return max(1, min(step.token_budget, self._max_rows - self._queue.num_decode_rows))

    def _schedule_prefills(self, step: _StepState) -> None:
        """Give the shortest prefill up to half of the budget, and the rest to the oldest first.

        The shortest may be the next waiting group, so that long prompts do not block a short one.
        """
        prefill_lengths = {group: group.count_prefill_tokens() for group in step.prefill_groups}
        if not prefill_lengths:
            return
        if (
            sum(prefill_lengths.values()) >= self._get_token_limit(step)
            and (candidate := self._queue.get_next_group())
            and not self._queue.get_num_running_seqs(candidate)
            and candidate.count_prefill_tokens() < min(prefill_lengths.values())
            and self._admit_group(step, candidate)
        ):
            prefill_lengths[candidate] = candidate.count_prefill_tokens()
        limit = self._get_token_limit(step)
        shortest = min(prefill_lengths, key=prefill_lengths.__getitem__)
        if shortest is not step.prefill_groups[0]:
            del prefill_lengths[shortest]
            self._schedule_chunks(
                step, shortest, max(limit // 2, limit - sum(prefill_lengths.values()))
            )
        for group in prefill_lengths:
            self._schedule_chunks(step, group, limit)

    def _schedule_chunks(self, step: _StepState, group: SequenceGroup, token_limit: int) -> None:
        """Add chunks for `group` until each of its models has `token_limit` prefill tokens."""
        if group in step.requeued_groups:
            return
        chunk_lengths = []
        for seq in group.seqs:
            if not seq.is_draft_only and (requested_count := seq.num_uncomputed_tokens - 1) > 0:
                count = min(requested_count, token_limit - step.token_counts[seq.model])
                if count < requested_count:
                    step.incomplete_groups.add(group)
                if count > 0:
                    step.token_counts[seq.model] += count
                    chunk_lengths.append((seq, count))
        # If the group samples, the runner computes deferred tokens when it needs their logits.
        step.plan.chunks += [
            PlannedChunk(group, seq, seq.num_computed_tokens + count)
            for seq, count in chunk_lengths
            if seq.needs_prefill or group in step.incomplete_groups
        ]

    def _admit_group(self, step: _StepState, group: SequenceGroup) -> bool:
        """Start or resume `group`, and return whether it was admitted.

        This may suspend or preempt groups of requests that have more running sequences.
        """
        # True if no other group of its API request is running.
        is_first_group = not self._queue.get_num_running_seqs(group)
        if group in step.requeued_groups or (step.plan.num_preemptions and not is_first_group):
            return False
        has_budget = step.token_counts[group.expert_seq.model] < self._get_token_limit(step)
        if not ((has_budget or group.is_decoding) and self._reserve_rows(step, group)):
            return False
        is_suspended = group in self._suspended_groups
        if not is_suspended:
            for seq in group.seqs:  # this also references the blocks, so none is evicted
                seq.match_prefix(group.get_max_cached_tokens(seq))
        if (
            not is_suspended and _is_next_block_in_prefill(group, step.prefill_groups)
        ) or not self._reserve_blocks(step, group, is_first_group):
            if not is_suspended:
                group.free_blocks()
            return False

        if is_suspended:
            del self._suspended_groups[group]
        else:
            for seq in group.seqs:
                template_length = get_common_prefix_length(seq.token_ids, self._template_prefix_ids)
                max_tokens = min(template_length, group.get_max_cached_tokens(seq))
                seq.copy_partial_block(max_tokens, step.plan.kv_copies)
        if group.num_cached_tokens is None:
            group.num_cached_tokens = group.expert_seq.num_computed_tokens
            step.plan.admitted_groups.append(group)
        self._queue.start_group(group)
        step.prefill_groups.append(group)
        return True

    def _reserve_rows(self, step: _StepState, group: SequenceGroup) -> bool:
        """Suspend other requests' groups until `group` fits the batch. Return whether it does."""
        queue = self._queue
        if not self.running:
            return True
        while (
            queue.num_running_seqs + group.beam_width > self.max_num_seqs
            or queue.num_decode_rows + group.num_decode_rows > self._max_decode_rows
        ):
            if not (victim := queue.find_eviction_victim()):
                return False
            # The victim's request must keep at least as many running sequences as this request
            # would have, or the two would suspend each other in turn.
            num_seqs = queue.get_num_running_seqs(group)
            num_victim_seqs = queue.get_num_running_seqs(victim) - victim.beam_width
            if num_seqs and num_victim_seqs < num_seqs + group.beam_width:
                return False
            queue.requeue_group(victim)
            self._suspended_groups[victim] = None
            step.requeued_groups.add(victim)
        row_count = queue.num_decode_rows + max(step.token_counts.values(), default=0)
        return row_count + group.num_decode_rows <= self._max_rows

    def _reserve_blocks(self, step: _StepState, group: SequenceGroup, is_first_group: bool) -> bool:
        """Allocate blocks for `group`. Only a request's first group preempts running groups."""
        while not group.allocate_slots():
            victim = next((g for g in reversed(self._suspended_groups) if g is not group), None)
            victim = victim or (self._queue.find_eviction_victim() if is_first_group else None)
            if not victim:
                return False
            self._preempt_group(step, victim)
        return True

    def _preempt_group(self, step: _StepState, group: SequenceGroup) -> None:
        if group in self._suspended_groups:
            del self._suspended_groups[group]
        else:
            self._queue.requeue_group(group)
        group.free_blocks()
        group.is_decoding = False
        step.requeued_groups.add(group)
        step.plan.num_preemptions += 1
        self.num_preemptions += 1

    def _finish_plan(self, step: _StepState) -> BatchPlan:
        plan, incomplete_groups = step.plan, step.incomplete_groups
        if step.requeued_groups:
            plan.chunks = [
                chunk for chunk in plan.chunks if chunk.group not in step.requeued_groups
            ]
        for group in step.prefill_groups:
            group.is_decoding = group not in incomplete_groups and group not in step.requeued_groups
        plan.groups_to_sample = [group for group in self.running if group not in incomplete_groups]
        return plan


def _is_next_block_in_prefill(group: SequenceGroup, prefill_groups: list[SequenceGroup]) -> bool:
    """Return whether another group is about to cache the next block of `group`.

    `group` then waits for that block, so the choices of a request share one prefill.
    """
    seq = group.expert_seq
    end = seq.num_computed_tokens + seq.pool.block_size
    if end > group.get_max_cached_tokens(seq):
        return False
    return any(
        other.num_computed_tokens < end < len(other.token_ids)
        and other.token_ids[end - 1] == seq.token_ids[end - 1]  # avoids most hash comparisons
        and other.block_table  # empty if it was preempted in this step
        and other.get_block_hashes(end)[-1] == seq.get_block_hashes(end)[-1]
        for other in (other_group.expert_seq for other_group in prefill_groups)
    )
