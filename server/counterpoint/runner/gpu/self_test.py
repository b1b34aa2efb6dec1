"""The GPU runner's startup check, which compares its kernels with eager torch on this device."""

import numpy as np
import torch

from counterpoint.backends.cuda.self_test import TOLERANCES
from counterpoint.backends.cuda.transfer import use_device
from counterpoint.engine.protocol import AMATEUR, EXPERT
from counterpoint.execution.forward_context import ModelSet
from counterpoint.models.batch import SequenceInput
from counterpoint.runner.gpu.executor import GpuExecutor
from counterpoint.runner.gpu.input_batch import (
    NOT_A_TERM,
    DecodeInput,
    InputBatch,
    RequestSlotParams,
)
from counterpoint.runner.gpu.sampler import Sampler, SamplingMetadata
from counterpoint.runner.gpu.token_history import TokenHistory
from counterpoint.sampling.config import SamplerConfig
from counterpoint.sampling.contrast import compute_contrastive_scores
from counterpoint.sampling.metadata import SamplingContext
from counterpoint.sampling.penalties import apply_penalties
from counterpoint.sampling.sampler import sample_tokens

_TEST_CONFIGS = (
    SamplerConfig(alpha=0.1),
    SamplerConfig(alpha=0.01, temperature=1, top_p=0.6, repetition_penalty=2),
    SamplerConfig(temperature=2, top_k=20, top_p=0.9, frequency_penalty=1),
    SamplerConfig(temperature=3, min_p=0.01, presence_penalty=5),
)
_TERM_WEIGHT = -0.5
_MAX_NUM_TOKENS = 8
_NUM_TOP_LOGPROBS = 8


def check_sampler(vocab_size: int, device: torch.device) -> None:
    """Raise unless the sampling kernels select the same tokens as `sampling/` on random logits."""
    num_rows, generator = len(_TEST_CONFIGS), torch.Generator().manual_seed(0)
    logits, term_logits = 3 * torch.randn(2, num_rows, vocab_size, generator=generator)
    # Each history is a prompt of one token, and an output that repeats the top-1 token.
    histories = [[0, token_id, token_id] for token_id in logits.argmax(dim=-1).tolist()]
    slot_params = [
        RequestSlotParams(row, histories[row], 1, _MAX_NUM_TOKENS, config, alpha=config.alpha)
        for row, config in enumerate(_TEST_CONFIGS)
    ]
    history = TokenHistory(num_rows, _MAX_NUM_TOKENS, device)
    sampler = Sampler(history, vocab_size, frozenset())
    history.add_requests(slot_params)
    sampler.add_requests(slot_params)
    device_logits, device_term_logits = logits.to(device, copy=True), term_logits.to(device)
    metadata = SamplingMetadata(
        slots=np.arange(num_rows),
        draft_offsets=np.zeros(num_rows, np.int64),
        output_positions=np.full(num_rows, 2),
        term_addresses=np.array([[row.data_ptr()] for row in device_term_logits]),
        term_weights=np.full((num_rows, 1), _TERM_WEIGHT, np.float32),
    )
    results = torch.empty(3 * num_rows, dtype=torch.int32, device=device)
    with use_device(device):
        param_tables = sampler.process_logits(device_logits, metadata)
        sampler.sample_tokens(device_logits, param_tables, results)

    contexts = [SamplingContext(s.sampling, s.token_ids[:1], s.token_ids[1:]) for s in slot_params]
    apply_penalties(logits, contexts)
    alphas = torch.tensor([[config.alpha] for config in _TEST_CONFIGS])
    terms = [(torch.tensor(_TERM_WEIGHT), term_logits)]
    scores = compute_contrastive_scores(logits, alphas, torch.ones(1), terms)
    token_ids = torch.arange(vocab_size).expand_as(scores)
    temperatures = [config.temperature for config in _TEST_CONFIGS]
    expected = sample_tokens(scores, token_ids, contexts, temperatures).tolist()
    if (actual := results[:num_rows].tolist()) != expected:
        raise RuntimeError(f"the sampling kernels returned {actual}, and torch {expected}")


def check_executor(executor: GpuExecutor, models: ModelSet, max_model_len: int) -> None:
    """Raise unless overlapping steps report the logprobs that one forward pass gives.

    This writes to the first KV blocks, so it must run before any block is allocated.
    """
    max_num_tokens = min(_MAX_NUM_TOKENS, max_model_len)
    block_table = range(-(-max_num_tokens // models.block_size))
    decodes = {EXPERT: [DecodeInput(0, NOT_A_TERM, 0.0, 0, 0, block_table)]}
    if AMATEUR in models.states:
        decodes[AMATEUR] = [DecodeInput(0, 0, _TERM_WEIGHT, 0, 0, block_table)]
    sampling = SamplerConfig(temperature=1)
    new_requests = [
        RequestSlotParams(0, [0], 1, max_num_tokens, sampling, num_logprobs=_NUM_TOP_LOGPROBS)
    ]
    pending_outputs = []
    # Every step passes the initial token count of 1, so the executor must correct it on the device.
    for draft_length in 0, 2, 0:
        draft_inputs = decodes.get(AMATEUR, decodes[EXPERT]) if draft_length else []
        batch = InputBatch(new_requests, [0], [1], [draft_length], decodes, {}, draft_inputs)
        executor.launch_forward(batch)
        pending_outputs.append(executor.launch_sampling([1], None))
        new_requests = []

    token_ids, top_logprobs = [0], []
    for output in (pending.wait_for_output() for pending in pending_outputs):
        num_sampled_tokens = output.num_sampled_tokens[0]
        token_ids += output.token_ids[:num_sampled_tokens]
        top_logprobs += [dict(output.logprobs[row][1]) for row in range(num_sampled_tokens)]
    model, kv_cache = models.states[EXPERT]
    seq_input = SequenceInput(token_ids[:-1], 0, block_table, len(top_logprobs))
    hidden_states = model.forward([seq_input], kv_cache)
    expected = model.compute_logits(hidden_states).log_softmax(dim=-1).cpu()
    errors = [
        (torch.tensor(list(top.values())) - row[list(top)]) / row.std()
        for top, row in zip(top_logprobs, expected, strict=True)
    ]
    # Twice the tolerance for logits, because a logprob also has the error of its normalizer.
    error, tolerance = torch.cat(errors).square().mean().sqrt(), 2 * TOLERANCES[hidden_states.dtype]
    if not error <= tolerance:
        raise RuntimeError(f"the relative error of its logprobs is {error:.1%}")
