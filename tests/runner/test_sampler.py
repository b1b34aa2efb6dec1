"""The sampling kernels select the same tokens as the torch sampler in `counterpoint.sampling`."""

import math
import random

import numpy as np
import pytest
import torch

from counterpoint.runner.gpu import sampler as sampler_module
from counterpoint.runner.gpu.input_batch import RequestSlotParams
from counterpoint.runner.gpu.sampler import Sampler, SamplingMetadata
from counterpoint.runner.gpu.token_history import TokenHistory
from counterpoint.sampling.config import SamplerConfig
from counterpoint.sampling.contrast import compute_contrast_stats, compute_contrastive_scores
from counterpoint.sampling.metadata import SamplingContext
from counterpoint.sampling.penalties import apply_penalties
from counterpoint.sampling.sampler import FAILED_TOKEN_ID, sample_tokens
from tests.devices import DEVICE, IS_INTERPRETED

VOCAB_SIZE = 600 if IS_INTERPRETED else 128_256
PADDED_VOCAB_SIZE = VOCAB_SIZE + 8
NUM_PROMPT_TOKENS = 20


@pytest.fixture(autouse=True)
def use_small_kernel_blocks(monkeypatch):
    if IS_INTERPRETED:
        monkeypatch.setattr(sampler_module, "SCAN_BLOCK", 256)
        monkeypatch.setattr(sampler_module, "CANDIDATE_BLOCK", 256)


def sample_with_kernels(configs, histories, expert_logits, term_logits, term_weights):
    """Return three lists, by row: the sampled token id, the number of plausible tokens, and
    whether the top-scoring token differs from the expert's top-1 token.
    """
    num_rows = len(configs)
    token_history = TokenHistory(num_rows, 1024, DEVICE)
    sampler = Sampler(token_history, VOCAB_SIZE, frozenset())
    slot_params = [
        RequestSlotParams(slot, history, NUM_PROMPT_TOKENS, 1024, config, alpha=config.alpha)
        for slot, (config, history) in enumerate(zip(configs, histories, strict=True))
    ]
    token_history.add_requests(slot_params)
    sampler.add_requests(slot_params)
    expert_logits, term_logits = expert_logits.to(DEVICE, copy=True), term_logits.to(DEVICE)
    metadata = SamplingMetadata(
        np.arange(num_rows),
        np.zeros(num_rows, np.int64),
        np.array([len(history) - NUM_PROMPT_TOKENS for history in histories]),
        np.array(
            [
                [row.data_ptr() if weight else 0]
                for row, weight in zip(term_logits, term_weights, strict=True)
            ]
        ),
        np.array(term_weights, np.float32)[:, None],
    )
    results = torch.empty(3 * num_rows, dtype=torch.int32, device=DEVICE)
    sampler.sample_tokens(expert_logits, sampler.process_logits(expert_logits, metadata), results)
    return results.view(3, -1).tolist()


def sample_with_torch(configs, histories, expert_logits, term_logits, term_weights):
    contexts = [
        SamplingContext(config, history[:NUM_PROMPT_TOKENS], history[NUM_PROMPT_TOKENS:])
        for config, history in zip(configs, histories, strict=True)
    ]
    apply_penalties(expert_logits := expert_logits.clone(), contexts)
    expert_logits, term_logits = expert_logits[:, :VOCAB_SIZE], term_logits[:, :VOCAB_SIZE]
    alphas = torch.tensor([[float(config.alpha)] for config in configs])
    scores = compute_contrastive_scores(
        expert_logits, alphas, torch.ones(1), [(torch.tensor(term_weights)[:, None], term_logits)]
    )
    token_ids = torch.arange(VOCAB_SIZE).expand(scores.shape)
    sampled = sample_tokens(scores, token_ids, contexts, [config.temperature for config in configs])
    return torch.stack([sampled, *compute_contrast_stats(expert_logits, scores)]).tolist()


@pytest.mark.parametrize("seed", range(2 if IS_INTERPRETED else 4))
def test_random_settings_give_the_same_tokens_as_torch(seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    num_rows = 24 if IS_INTERPRETED else 128
    expert_logits, term_logits = 3 * torch.randn(
        2, num_rows, PADDED_VOCAB_SIZE, generator=generator
    )
    expert_logits[::4] = expert_logits[::4].round()  # ties at the top-k and top-p boundaries
    top_token_ids = expert_logits[:, :VOCAB_SIZE].topk(12).indices.tolist()
    histories = [rng.choices(ids, k=NUM_PROMPT_TOKENS // 4) * 4 for ids in top_token_ids]
    for history, ids in zip(histories, top_token_ids, strict=True):
        history += rng.choices(ids[::2], k=rng.choice([0, 3, 600]))
    configs = [
        SamplerConfig(
            alpha=rng.choice([0, 0, 0.01, 0.1, 1]),
            temperature=rng.choice([0, 0.3, 1, 3]),
            top_k=rng.choice([0, 0, 1, 5, 300]),
            top_p=rng.choice([1, 0.9, 0.3, 1e-9]),
            min_p=rng.choice([0, 0, 0.05, 1]),
            seed=rng.randrange(2**64),
            repetition_penalty=rng.choice([1, 1, 1.3]),
            presence_penalty=rng.choice([0, 0, 0.5]),
            frequency_penalty=rng.choice([0, 0, -0.01, 0.2]),
            logit_bias=rng.choice([(), ((ids[3], 1.5),)]),
        )
        for ids in top_token_ids
    ]
    inputs = (
        configs,
        histories,
        expert_logits,
        term_logits,
        [rng.choice([0.0, -1.0, 0.4]) for _ in configs],
    )
    assert sample_with_kernels(*inputs) == sample_with_torch(*inputs)


def test_sampling_without_truncation_uses_the_same_noise_as_torch():
    configs = [SamplerConfig(temperature=1, seed=seed) for seed in range(12)]
    histories = [[0] * (NUM_PROMPT_TOKENS + position) for position in range(12)]
    logits = torch.zeros(12, PADDED_VOCAB_SIZE)
    inputs = configs, histories, logits, logits, [0.0] * 12
    token_ids, *_ = sample_with_kernels(*inputs)
    assert token_ids == sample_with_torch(*inputs)[0]
    assert len(set(token_ids)) > 6


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_with_nan_or_no_allowed_token_fails_without_affecting_others(temperature):
    expert_logits, term_logits = torch.zeros(2, 4, PADDED_VOCAB_SIZE)
    expert_logits[:, 7] = 100
    expert_logits[0, 300], term_logits[1, 7], expert_logits[2] = math.nan, math.nan, -math.inf
    configs = [SamplerConfig(alpha=0.1, temperature=temperature, top_p=0.5)] * 4
    histories = [[0] * NUM_PROMPT_TOKENS] * 4
    token_ids, *_ = sample_with_kernels(configs, histories, expert_logits, term_logits, [-1.0] * 4)
    assert token_ids == [FAILED_TOKEN_ID, FAILED_TOKEN_ID, FAILED_TOKEN_ID, 7]
