"""The scheduler. It exchanges only `SchedulerOutput` and `ModelRunnerOutput` with the runner."""

from collections.abc import Iterable
from dataclasses import fields
from functools import partial

from counterpoint.engine.protocol import (
    AMATEUR,
    EXPERT,
    EngineCoreOutput,
    EngineCoreRequest,
    EngineLimits,
    IterationStats,
    SchedulerStats,
    StepOutputs,
)
from counterpoint.scheduling.beam_search import BeamSearchGroup
from counterpoint.scheduling.block_pool import BlockPool
from counterpoint.scheduling.output import (
    KVCopies,
    ModelRunnerOutput,
    NewRequestData,
    PrefillChunk,
    RunnerCapabilities,
    SampledTokens,
    SchedulerOutput,
)
from counterpoint.scheduling.planner import BatchPlan, BatchPlanner, PlannedChunk
from counterpoint.scheduling.sequence import Sequence
from counterpoint.scheduling.sequence_group import SequenceGroup

# Draft slots evict cached blocks, so a step's total is limited to a fraction of the KV cache.
_DRAFT_SLOT_FRACTION = 1 / 16
_MIN_DRAFT_SLOTS_PER_STEP = 128


class Scheduler:
    def __init__(
        self,
        limits: EngineLimits,
        capabilities: RunnerCapabilities,
        max_num_seqs: int,
        template_prefix_ids: tuple[int, ...] = (),
    ) -> None:
        self.max_num_seqs = max_num_seqs
        self.planner = BatchPlanner(
            max_num_seqs,
            capabilities.max_num_batched_tokens,
            template_prefix_ids,
            prefill_budget_divisor=capabilities.prefill_budget_divisor,
            attention_breakeven_tokens=capabilities.attention_breakeven_tokens,
        )
        self._capabilities = capabilities
        self._eos_token_ids = limits.eos_token_ids
        self._pools = {m: BlockPool(limits.num_blocks, limits.block_size) for m in limits.models}
        num_slots = limits.num_blocks * limits.block_size
        self._max_draft_slots_per_step = max(
            _MIN_DRAFT_SLOTS_PER_STEP, int(_DRAFT_SLOT_FRACTION * num_slots)
        )
        self._group_by_request_id: dict[int, SequenceGroup] = {}
        # By the id under which the runner knows a group: that of its first request.
        self._groups: dict[int, SequenceGroup] = {}
        # The next four accumulate until the next `schedule` or `update_from_output`.
        self._finished_ids: list[int] = []
        self._kv_copies: KVCopies = {}
        self._prefilled_seqs: list[Sequence] = []
        self._stats = IterationStats()

    @property
    def has_unfinished_requests(self) -> bool:
        return bool(self._groups)

    def get_stats(self) -> SchedulerStats:
        num_running = sum([len(group.requests) for group in self.planner.running])
        kv_usage = {model: pool.usage for model, pool in self._pools.items()}
        return SchedulerStats(num_running, len(self._group_by_request_id) - num_running, kv_usage)

    def add_requests(self, requests: Iterable[EngineCoreRequest]) -> None:
        searches: dict[int, SequenceGroup] = {}
        for request in requests:
            search_id = request.beams.search_id if request.beams and request.max_tokens else None
            if search_id is not None and search_id in searches:
                group = searches[search_id]
                group.requests[request.id] = request
            else:
                group = self._groups[request.id] = self._create_group(request)
                self.planner.add_group(group)
                if search_id is not None:
                    searches[search_id] = group
            self._group_by_request_id[request.id] = group

    def finish_request(self, request_id: int) -> None:
        """Remove a finished or aborted request. An unknown id is ignored."""
        if group := self._group_by_request_id.pop(request_id, None):
            del group.requests[request_id]
            if not group.requests:
                del self._groups[group.request.id]
                self.planner.remove_group(group)
                self._finished_ids.append(group.request.id)

    def schedule(self) -> SchedulerOutput:
        self._cache_prefilled_blocks()
        plan = self.planner.plan_step()
        for model, pairs in plan.kv_copies.items():
            self._kv_copies.setdefault(model, []).extend(pairs)
        scheduled = SchedulerOutput(self._finished_ids, kv_copies=self._kv_copies)
        self._finished_ids, self._kv_copies = [], {}
        self._stats.num_preemptions += plan.num_preemptions
        scheduled.new_requests = [self._record_admission(group) for group in plan.admitted_groups]
        scheduled.prefills = [self._schedule_prefill(chunk) for chunk in plan.chunks]
        self._schedule_decodes(plan, scheduled)
        return scheduled

    def update_from_output(
        self, scheduled: SchedulerOutput, output: ModelRunnerOutput
    ) -> StepOutputs:
        """Apply a step's `output`, ignoring requests that finished or were aborted meanwhile."""
        groups, outputs = self._groups, []
        self._cache_prefilled_blocks()
        for request_id, logprobs in output.prompt_logprobs.items():
            if group := groups.get(request_id):
                group.prompt_logprobs += logprobs
        for request_id in scheduled.prompt_only_request_ids:
            if group := groups.get(request_id):
                outputs.append(group.append_tokens(SampledTokens()))
        for decode in scheduled.decodes:
            if not (group := groups.get(decode.request_id)):
                continue
            group.num_pending_tokens -= 1 + decode.num_draft_slots
            if sampled := output.sampled.get(decode.request_id):
                if sampled.failure:
                    outputs.append(
                        EngineCoreOutput(decode.request_id, finish_reason=sampled.failure)
                    )
                else:
                    outputs.append(group.append_tokens(sampled))
        for request_id, continuations in output.beam_continuations.items():
            group = groups.get(request_id)
            # A search that was preempted during the step has restarted, and has no blocks.
            if isinstance(group, BeamSearchGroup) and group.expert_seq.block_table:
                outputs += group.extend_beams(continuations, self._kv_copies)

        for field in fields(output.stats):
            setattr(self._stats, field.name, getattr(output.stats, field.name))
        return self._finish_step(outputs)

    def fail_step(self, scheduled: SchedulerOutput) -> list[EngineCoreOutput]:
        """End every request that has work in `scheduled`, whose KV may now be incomplete."""
        group_ids = [chunk.request_id for chunk in scheduled.prefills]
        group_ids += [decode.request_id for decode in scheduled.decodes]
        group_ids += [data.request.id for data in scheduled.new_requests]
        outputs = [
            EngineCoreOutput(request_id, finish_reason="error")
            for group_id in dict.fromkeys([*group_ids, *scheduled.prompt_only_request_ids])
            if group_id in self._groups
            for request_id in self._groups[group_id].requests
        ]
        for output in outputs:
            self.finish_request(output.request_id)
        return outputs

    def _create_group(self, request: EngineCoreRequest) -> SequenceGroup:
        stop_token_ids = request.get_stop_token_ids(self._eos_token_ids)
        if request.beams and request.max_tokens:
            return BeamSearchGroup(request, partial(self._create_seqs, request), stop_token_ids)
        return SequenceGroup(request, self._create_seqs(request), stop_token_ids)

    def _create_seqs(self, request: EngineCoreRequest) -> list[Sequence]:
        # Each spec is (model, prompt, max_deferred_tokens).
        specs: list[tuple[str, tuple[int, ...], int | None]] = [(EXPERT, request.prompt, 1)]
        if request.max_tokens:
            max_deferred_tokens = self._capabilities.max_deferred_tokens
            specs += [(term.model, term.prompt, max_deferred_tokens) for term in request.terms]
        if self._needs_draft_only_seq(request):
            specs.append((AMATEUR, request.prompt, None))
        return [
            Sequence(model, self._pools[model], prompt, request.cache_salt, limit)
            for model, prompt, limit in specs
        ]

    def _needs_draft_only_seq(self, request: EngineCoreRequest) -> bool:
        """Return whether the amateur drafts for `request` although no term uses the amateur."""
        can_draft = self._capabilities.max_draft_batch_size > 0 and AMATEUR in self._pools
        has_amateur_term = any(term.model == AMATEUR for term in request.terms)
        return can_draft and request.max_tokens > 0 and not (has_amateur_term or request.beams)

    def _record_admission(self, group: SequenceGroup) -> NewRequestData:
        self._stats.admitted_request_ids += group.requests
        self._stats.num_cache_queries += len(group.request.prompt)
        self._stats.num_cache_hits += group.num_cached_tokens or 0
        return NewRequestData(group.request, self._needs_draft_only_seq(group.request))

    def _schedule_prefill(self, chunk: PlannedChunk) -> PrefillChunk:
        """Advance `num_computed_tokens` now, so that an overlapping step continues from `end`."""
        group, seq, end = chunk
        start, seq.num_computed_tokens = seq.num_computed_tokens, end
        self._prefilled_seqs.append(seq)
        logprob_token_ids = []
        if seq is group.expert_seq and group.num_unscored_tokens:
            logprob_token_ids = seq.token_ids[max(start, len(group.prompt_logprobs)) + 1 : end + 1]
        return PrefillChunk(
            request_id=group.request.id,
            model=seq.model,
            token_ids=seq.token_ids[start:end],
            start=start,
            block_table=seq.block_table,
            logprob_token_ids=logprob_token_ids,
            num_top_logprobs=group.request.logprobs or 0,
        )

    def _cache_prefilled_blocks(self) -> None:
        """Add the full blocks of launched prefill chunks to the prefix cache.

        If their step failed, `fail_step` has already freed the blocks, so none is cached.
        """
        for seq in self._prefilled_seqs:
            seq.cache_full_blocks()
        self._prefilled_seqs.clear()

    def _schedule_decodes(self, plan: BatchPlan, scheduled: SchedulerOutput) -> None:
        max_draft_slots = self._get_max_draft_slots(plan)
        for group in plan.groups_to_sample:
            if group.num_pending_tokens and not self._allocate_pending_slots(group):
                continue
            if not group.request.max_tokens:
                group.num_pending_tokens = 1  # so that it is scheduled only once
                scheduled.prompt_only_request_ids.append(group.request.id)
                continue
            num_draft_slots = max_draft_slots and self._allocate_draft_slots(group, max_draft_slots)
            decodes = group.create_decode_requests(num_draft_slots)
            group.num_pending_tokens += len(decodes) + num_draft_slots
            scheduled.decodes += decodes

    def _get_max_draft_slots(self, plan: BatchPlan) -> int:
        """Speculate only in decode steps, which are memory-bound.

        A step with prefill chunks is compute-bound, so draft tokens would add latency.
        """
        groups = plan.groups_to_sample
        if plan.chunks or not 0 < len(groups) <= self._capabilities.max_draft_batch_size:
            return 0
        if any(isinstance(group, BeamSearchGroup) for group in groups):
            return 0
        limit = self._max_draft_slots_per_step // len(groups)
        return min(self._capabilities.max_draft_slots, limit)

    def _allocate_pending_slots(self, group: SequenceGroup) -> bool:
        """Return whether `group` can sample again before its previous step's tokens are known."""
        if group.num_remaining_tokens <= 1 or group.request.needs_host_scores:
            return False
        return group.allocate_slots(min(group.num_pending_tokens, group.num_remaining_tokens - 1))

    def _allocate_draft_slots(self, group: SequenceGroup, num_slots: int) -> int:
        """Allocate up to `num_slots` draft slots without preempting, and return their number."""
        while num_slots:
            num_lookahead_slots = group.num_pending_tokens + num_slots
            if not self._capabilities.has_tree_drafts:
                num_lookahead_slots = min(num_lookahead_slots, group.num_remaining_tokens - 1)
            if group.allocate_slots(num_lookahead_slots):
                break
            num_slots //= 2
        return num_slots

    def _finish_step(self, outputs: list[EngineCoreOutput]) -> StepOutputs:
        for output in outputs:
            if output.finish_reason:
                self.finish_request(output.request_id)
        stats, self._stats = self._stats, IterationStats()
        return StepOutputs(outputs, stats)
