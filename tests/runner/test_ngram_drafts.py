"""Without an amateur, the GPU runner drafts by n-gram lookup on the device."""

import random

import numpy as np

from counterpoint.engine.protocol import EngineCoreRequest
from counterpoint.runner.gpu.input_batch import RequestSlotParams
from counterpoint.runner.gpu.token_history import TokenHistory
from counterpoint.sampling.config import SamplerConfig
from counterpoint.spec_decode.ngram import NgramProposer
from tests import oracle
from tests.devices import DEVICE
from tests.engine.engine_helpers import run_to_completion
from tests.runner.gpu_engine_helpers import create_gpu_engine
from tests.tiny import VOCAB_SIZE


def test_the_kernel_drafts_the_same_tokens_as_the_host_proposer():
    rng = random.Random(0)
    sequences = [rng.choices(range(size), k=n) for size in (2, 3, 6) for n in (30, 90, 2500)]
    token_history = TokenHistory(len(sequences), 2500, DEVICE)
    token_history.add_requests(
        [
            RequestSlotParams(slot, ids, 1, 2500, SamplerConfig())
            for slot, ids in enumerate(sequences)
        ]
    )
    token_history.propose_ngram_drafts(np.arange(len(sequences)), 7)
    for token_ids, device_token_ids in zip(
        sequences, token_history.token_ids.tolist(), strict=True
    ):
        match_length, expected = NgramProposer().propose_tokens(token_ids, (), 7)
        assert match_length
        assert device_token_ids[: len(token_ids) + 7] == token_ids + expected


def test_a_repeating_output_takes_fewer_steps_and_is_unchanged():
    engine, models = create_gpu_engine("gpt2", None, speculate=True)
    request = EngineCoreRequest(0, (5, 6), 24, ignore_eos=True)
    step_indices = []
    [result] = run_to_completion(engine, [request], step_indices.append)
    assert result.token_ids == oracle.generate_greedy(models, request, VOCAB_SIZE)
    assert len(step_indices) < 20
