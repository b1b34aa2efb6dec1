"""Runs a `Scheduler` and a `FakeRunner` on random requests, and checks every request's outputs."""

import random
from collections import defaultdict
from dataclasses import replace
from operator import itemgetter

from counterpoint.engine.protocol import (
    AMATEUR,
    EXPERT,
    BeamSearchParams,
    EngineCoreRequest,
    EngineLimits,
    ScoreTerm,
)
from counterpoint.sampling.config import SamplerConfig
from counterpoint.scheduling.output import RunnerCapabilities
from counterpoint.scheduling.scheduler import Scheduler
from tests.scheduling.fake_runner import (
    EOS_TOKEN_ID,
    VOCAB_SIZE,
    FakeRunner,
    compute_scores,
    select_next_token,
)

_TEMPLATE_PREFIX_IDS = (0,) * 10
_NUM_ARRIVAL_STEPS = 40
_MAX_STEPS = 5000

# The 0 is a placeholder for `max_num_batched_tokens`, which `_create_engine` sets.
_CHAIN_DRAFTS = RunnerCapabilities(0, max_draft_batch_size=4, max_draft_slots=5)
CAPABILITIES = {
    "synchronous": RunnerCapabilities(0),
    "deferred terms and tree drafts": _CHAIN_DRAFTS._replace(
        max_deferred_tokens=4, has_tree_drafts=True
    ),
    "chain drafts": _CHAIN_DRAFTS,
    "overlapping": RunnerCapabilities(0, overlaps_steps=True),
    "overlapping with chain drafts": _CHAIN_DRAFTS._replace(overlaps_steps=True),
}


def run_simulation(engine_class, capabilities, seed, failure_rate=0.0):
    """Return how often each kind of event occurred. `engine_class` has the methods of `Engine`."""
    rng = random.Random(seed)
    engine = _create_engine(engine_class, capabilities, rng, failure_rate)
    scheduler, runner = engine.scheduler, engine.runner
    event_counts = runner.event_counts
    requests = []
    unfinished_ids = set()
    outputs_by_id = defaultdict(list)
    for step in range(_MAX_STEPS):
        if step < _NUM_ARRIVAL_STEPS and rng.random() < 0.4:
            new_requests = _create_requests(rng, len(requests), engine.limits)
            scheduler.add_requests(new_requests)
            requests += new_requests
            unfinished_ids.update(request.id for request in new_requests)
        if unfinished_ids and rng.random() < 0.05:
            request_id = rng.choice(sorted(unfinished_ids))
            scheduler.finish_request(request_id)
            unfinished_ids.remove(request_id)
            event_counts["abort"] += 1
        if step >= _NUM_ARRIVAL_STEPS and not engine.has_work:
            break
        outputs, stats = engine.step()
        for output in outputs:
            assert output.request_id in unfinished_ids
            outputs_by_id[output.request_id].append(output)
            if output.finish_reason:
                unfinished_ids.remove(output.request_id)
                event_counts[output.finish_reason] += 1
        event_counts["cache_hit"] += stats.num_cache_hits
        event_counts["preemption"] += stats.num_preemptions
        for group in scheduler.planner.waiting:
            event_counts["suspension"] += bool(group.expert_seq.block_table)

    assert not unfinished_ids
    assert not engine.has_work
    stats = scheduler.get_stats()
    assert (stats.num_running, stats.num_waiting) == (0, 0)
    assert not any(stats.kv_usage.values())
    engine.step()  # sends the last `finished_request_ids` to the runner
    assert not runner.states
    for request in requests:
        _assert_correct_outputs(request, outputs_by_id[request.id], runner.failed_request_ids)
        event_counts["prompt_only"] += not request.max_tokens
        event_counts["prompt_scoring"] += request.score_prompt
    return event_counts


def _create_engine(engine_class, capabilities, rng, failure_rate):
    block_size = rng.choice([1, 3, 4, 8])
    limits = EngineLimits(
        models=frozenset([EXPERT, AMATEUR]),
        vocab_size=VOCAB_SIZE,
        max_model_len=40,
        eos_token_ids=frozenset([EOS_TOKEN_ID]),
        num_blocks=rng.choice([48, 64, 100, 400]) // block_size,
        block_size=block_size,
    )
    capabilities = capabilities._replace(
        max_num_batched_tokens=rng.choice([3, 8, 64]), prefill_budget_divisor=rng.choice([1, 16])
    )
    scheduler = Scheduler(limits, capabilities, rng.randint(2, 8), _TEMPLATE_PREFIX_IDS)
    return engine_class(limits, scheduler, FakeRunner(capabilities, block_size, rng, failure_rate))


def _create_requests(rng, first_id, limits):
    """Return an `EngineCoreRequest` for each choice of one API request, or [] if it is too long."""
    prompt = (*[0] * rng.randrange(13), *rng.choices([0, 1], k=rng.randint(1, 6)))
    terms = tuple(
        ScoreTerm(model, rng.choice([prompt, prompt[-1:]]), rng.choice([-1.0, 1.0]))
        for model in rng.choice([[], [AMATEUR], [AMATEUR], [AMATEUR, EXPERT]])
    )
    beams = BeamSearchParams(first_id, rng.randint(2, 3)) if rng.random() < 0.2 else None
    request = EngineCoreRequest(
        id=first_id,
        prompt=prompt,
        max_tokens=rng.choice([0, 1, 2, 5, 12, 20]),
        terms=terms,
        ignore_eos=rng.random() < 0.6,
        score_prompt=rng.random() < 0.2,
        cache_salt=rng.choice(["", "", "salt"]),
        beams=beams,
        api_request_id=first_id,
    )
    max_tokens = min(request.max_tokens, limits.get_max_new_tokens(request))
    if max_tokens < 0:
        return []
    num_choices = rng.randint(1, beams.width) if beams else rng.choice([1, 1, 2, 4])
    return [
        replace(
            request,
            id=first_id + index,
            max_tokens=max_tokens,
            sampling=SamplerConfig(choice_index=index),
        )
        for index in range(num_choices)
    ]


def _assert_correct_outputs(request, outputs, failed_request_ids):
    """Assert that `outputs` has the expected tokens, or a prefix after an abort or an error."""
    is_beam_search = request.beams and request.max_tokens
    expected_ids = (
        _run_reference_beam_search(request) if is_beam_search else _generate_greedy(request)
    )
    token_ids = tuple(token_id for output in outputs for token_id in output.token_ids)
    assert token_ids == expected_ids[: len(token_ids)]
    finish_reason = outputs[-1].finish_reason if outputs else None
    if finish_reason == "error":
        # The runner identifies a beam search by the id of its first request.
        assert (request.beams.search_id if is_beam_search else request.id) in failed_request_ids
    elif finish_reason:
        assert token_ids == expected_ids
        assert finish_reason == ("stop" if _ends_with_eos(request, token_ids) else "length")
        num_scored_tokens = len(request.prompt) - 1 if request.score_prompt else 0
        assert [entry.chosen for output in outputs for entry in output.prompt_logprobs] == [
            compute_scores(request.prompt[:index])[request.prompt[index]]
            for index in range(1, num_scored_tokens + 1)
        ]


def _ends_with_eos(request, output_ids):
    return not request.ignore_eos and output_ids[-1:] == (EOS_TOKEN_ID,)


def _is_finished(request, output_ids):
    return len(output_ids) == request.max_tokens or _ends_with_eos(request, output_ids)


def _generate_greedy(request):
    output_ids = ()
    while not _is_finished(request, output_ids):
        output_ids += (select_next_token(request.prompt + output_ids),)
    return output_ids


def _run_reference_beam_search(request):
    """Return the hypothesis of rank `choice_index`, from a search without early stopping."""
    width = request.beams.width
    beams, hypotheses = [(0.0, ())], []
    while beams:
        candidates = [
            (total_score + score, (*output_ids, token_id))
            for total_score, output_ids in beams
            for token_id, score in enumerate(compute_scores(request.prompt + output_ids))
        ]
        candidates.sort(key=itemgetter(0), reverse=True)
        for score, output_ids in candidates[:width]:
            if _is_finished(request, output_ids):
                hypotheses.append((score / len(output_ids), output_ids))
        beams = [beam for beam in candidates if not _is_finished(request, beam[1])][:width]
    _, output_ids = sorted(hypotheses, reverse=True)[request.sampling.choice_index]
    return output_ids
