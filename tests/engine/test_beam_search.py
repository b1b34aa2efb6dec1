"""Expert-only beam search matches transformers; contrastive beam search matches a reference."""

import itertools
import math
import random
from dataclasses import replace

import pytest
import torch

from counterpoint.engine.protocol import EXPERT, BeamSearchParams, EngineCoreRequest
from tests import oracle
from tests.engine.engine_helpers import (
    create_contrastive_request,
    create_engine,
    create_random_requests,
    run_to_completion,
)
from tests.tiny import EOS_TOKEN_ID, VOCAB_SIZE

PROMPT = tuple(range(20, 39))
# With this many stop tokens, beams end at different lengths.
STOP_TOKEN_IDS = frozenset(range(EOS_TOKEN_ID, VOCAB_SIZE, 9))
STOP_FIELDS = {"ignore_eos": False, "stop_token_ids": STOP_TOKEN_IDS}

_id_counter = itertools.count(1000)


@pytest.fixture(scope="module")
def engine_and_models():
    return create_engine("gpt2", "mistral", block_size=4)


def create_beam_requests(request, width, length_penalty=1.0, n=None):
    """Return the requests for the best `n` sequences of one search."""
    beams = BeamSearchParams(next(_id_counter), width, length_penalty)
    return [
        replace(
            request,
            id=next(_id_counter),
            beams=beams,
            sampling=replace(request.sampling, choice_index=i),
        )
        for i in range(n or width)
    ]


def compute_continuations(models, request, output_ids, total_score):
    scores = oracle.compute_scores(models, request, output_ids, VOCAB_SIZE, {EOS_TOKEN_ID}).tolist()
    return [
        (total_score + score, [*output_ids, token_id])
        for token_id, score in enumerate(scores)
        if score > -math.inf
    ]


def is_finished(request, output_ids):
    return output_ids[-1] in request.stop_token_ids or len(output_ids) == request.max_tokens


def rank_hypotheses(hypotheses, length_penalty):
    hypotheses = sorted(hypotheses, key=lambda item: -item[0] / len(item[1]) ** length_penalty)
    return [output_ids for _, output_ids in hypotheses]


def run_reference_search(models, request, width, length_penalty):
    """A beam search over the oracle's scores, without early stopping."""
    beams, hypotheses = [(0.0, [])], []
    while beams:
        candidates = [
            candidate
            for total_score, output_ids in beams
            for candidate in compute_continuations(models, request, output_ids, total_score)
        ]
        candidates.sort(reverse=True)
        hypotheses += [
            candidate for candidate in candidates[:width] if is_finished(request, candidate[1])
        ]
        beams = [candidate for candidate in candidates if not is_finished(request, candidate[1])]
        del beams[width:]
    return rank_hypotheses(hypotheses, length_penalty)[:width]


def enumerate_sequences(models, request, output_ids=(), total_score=0.0):
    for score, extended_ids in compute_continuations(
        models, request, list(output_ids), total_score
    ):
        if is_finished(request, extended_ids):
            yield score, extended_ids
        else:
            yield from enumerate_sequences(models, request, extended_ids, score)


@pytest.mark.parametrize("length_penalty", [-1.0, 0.0, 1.0, 2.0])
@pytest.mark.parametrize("width", [2, 5])
def test_expert_only_beams_match_transformers(engine_and_models, width, length_penalty):
    engine, models = engine_and_models
    generated_ids = models[EXPERT].generate(
        torch.tensor([PROMPT]),
        max_new_tokens=10,
        num_beams=width,
        num_return_sequences=width,
        length_penalty=length_penalty,
        early_stopping="never",
        eos_token_id=sorted(STOP_TOKEN_IDS),
        use_cache=False,
    )
    expected = [
        row[: next((i + 1 for i, token_id in enumerate(row) if token_id in STOP_TOKEN_IDS), None)]
        for row in generated_ids[:, len(PROMPT) :].tolist()
    ]
    request = EngineCoreRequest(0, PROMPT, 10, **STOP_FIELDS)
    results = run_to_completion(engine, create_beam_requests(request, width, length_penalty))
    assert [result.token_ids for result in results] == expected
    for result in results:
        assert result.finish_reason == (
            "stop" if result.token_ids[-1] in STOP_TOKEN_IDS else "length"
        )


@pytest.mark.parametrize("length_penalty", [0.0, 1.0, 2.0])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"alpha": 0.6},
        {
            "amateur_weight": 0.3,
            "base_weight": 1.5,
            "repetition_penalty": 1.3,
            "logit_bias": ((7, 2.0),),
        },
        {"request_fields": {**STOP_FIELDS, "min_tokens": 4}},
    ],
    ids=["defaults", "few candidates", "penalties", "min_tokens"],
)
def test_contrastive_beams_match_the_reference_search(engine_and_models, settings, length_penalty):
    engine, models = engine_and_models
    request = create_contrastive_request(
        0, PROMPT, 7, **{"request_fields": STOP_FIELDS, **settings}
    )
    expected = run_reference_search(models, request, 4, length_penalty)
    results = run_to_completion(
        engine, create_beam_requests(request, 4, length_penalty, n=len(expected))
    )
    assert [result.token_ids for result in results] == expected


def test_an_exhaustive_search_ranks_every_sequence_including_positive_scores(engine_and_models):
    engine, models = engine_and_models
    request = create_contrastive_request(0, PROMPT, 3, request_fields=STOP_FIELDS, alpha=0.45)
    sequences = list(enumerate_sequences(models, request))
    assert len(sequences) > 4
    assert max(sequences)[0] > 0
    results = run_to_completion(engine, create_beam_requests(request, len(sequences)))
    assert [result.token_ids for result in results] == rank_hypotheses(sequences, 1.0)


def test_the_last_hypothesis_repeats_if_there_are_fewer_than_n(engine_and_models):
    engine, models = engine_and_models
    request = create_contrastive_request(0, PROMPT, 6, alpha=1)
    results = run_to_completion(engine, create_beam_requests(request, 3))
    expected_ids = oracle.generate_greedy(models, request, VOCAB_SIZE)
    assert [result.token_ids for result in results] == [expected_ids] * 3


def test_each_beam_reports_the_logprobs_of_its_own_tokens(engine_and_models):
    engine, models = engine_and_models
    request = create_contrastive_request(
        0, PROMPT, 6, request_fields={"logprobs": 1, "score_prompt": True}
    )
    for result in run_to_completion(engine, create_beam_requests(request, 3)):
        token_ids = torch.tensor([*PROMPT, *result.token_ids])
        logprobs = models[EXPERT](token_ids[None]).logits[0, :-1].log_softmax(-1)
        reported_logprobs = [entry.chosen for entry in result.prompt_logprobs + result.logprobs]
        assert reported_logprobs == pytest.approx(
            logprobs.gather(1, token_ids[1:, None])[:, 0].tolist(), abs=1e-4
        )


@pytest.mark.parametrize("draft_strategy", [None, "amateur_tree", "int8_chain"])
def test_batching_and_preemption_change_no_result_with_or_without_beams(
    engine_and_models, draft_strategy
):
    small_cache_engine, _ = create_engine(
        "gpt2",
        "mistral",
        draft_strategy,
        block_size=3,
        kv_cache_tokens=120,
        max_num_batched_tokens=20,
    )
    groups = []
    for request in create_random_requests(random.Random(0), 16, sampled=True):
        if request.id % 2:
            greedy_sampling = replace(request.sampling, temperature=0, temperature_schedule=())
            group = create_beam_requests(replace(request, sampling=greedy_sampling), 3, n=2)
            # For most searches, max_tokens is the largest value that fits in the small KV cache.
            max_tokens = min(small_cache_engine.limits.get_max_new_tokens(group[0]), 30)
            groups.append([replace(member, max_tokens=max_tokens) for member in group])
        else:
            groups.append([request])
    unbatched_results = [
        result for group in groups for result in run_to_completion(engine_and_models[0], group)
    ]
    requests = list(itertools.chain.from_iterable(groups))
    assert run_to_completion(small_cache_engine, requests) == unbatched_results
    assert all(result.token_ids for result in unbatched_results)
    assert small_cache_engine.scheduler.planner.num_preemptions


def test_beams_share_the_blocks_of_their_prompt():
    engine, _ = create_engine("gpt2", "mistral", block_size=4, kv_cache_tokens=128)
    results = run_to_completion(
        engine, create_beam_requests(create_contrastive_request(0, range(81), 7), 5)
    )
    assert [len(result.token_ids) for result in results] == [7] * 5
    assert not engine.scheduler.planner.num_preemptions


def test_a_search_continues_until_all_its_requests_are_aborted(engine_and_models):
    engine, _ = engine_and_models
    requests = create_beam_requests(create_contrastive_request(0, PROMPT, 10), 3)
    expected = run_to_completion(engine, requests)

    def create_abort_hook(*aborted_requests):
        def abort_requests(step):
            if step == 4:
                for request in aborted_requests:
                    engine.abort_request(request.id)

        return abort_requests

    assert run_to_completion(engine, requests, create_abort_hook(requests[0]))[1:] == expected[1:]
    results = run_to_completion(engine, requests, create_abort_hook(*requests))
    assert not any(result.num_outputs for result in results)
