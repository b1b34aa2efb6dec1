"""Runs a model before the first request, to compile its kernels and measure its latency."""

import time

import torch

from counterpoint.models.batch import SequenceInput
from counterpoint.models.causal_lm import CausalLM
from counterpoint.spec_decode.latency import PROFILED_TOKEN_COUNTS, LatencyModel

_NUM_TIMING_ROUNDS = 3


def warm_up_model(model: CausalLM, block_size: int, measure_latency: bool) -> LatencyModel | None:
    """Compile the kernels of `model`. With `measure_latency`, return its latency model.

    This uses a small temporary KV cache, so that it touches no memory page of the main KV cache.
    """
    max_tokens = min(PROFILED_TOKEN_COUNTS[-1], model.config.max_model_len)
    block_table = range(-(-max_tokens // block_size))
    kv_cache = model.create_kv_cache(len(block_table), block_size)
    hidden_states = model.forward([SequenceInput([0, 0], 0, block_table, 1)], kv_cache)
    model.compute_logits(hidden_states, hidden_states.new_zeros((1, 1), dtype=torch.int64))
    kv_cache.copy_slots([1], [0])
    if not measure_latency:
        return None
    model.capture_graphs(kv_cache)

    def time_forward(num_tokens: int) -> float:
        start_time = time.perf_counter()
        seq_input = SequenceInput([0] * num_tokens, 0, block_table, num_tokens)
        model.compute_logits(model.forward([seq_input], kv_cache)).amax().item()
        return time.perf_counter() - start_time

    # The sizes are interleaved, so that a burst of machine load does not distort any one of them.
    rounds = [
        [time_forward(min(count, max_tokens)) for count in PROFILED_TOKEN_COUNTS]
        for _ in range(_NUM_TIMING_ROUNDS)
    ]
    return LatencyModel([min(timings) for timings in zip(*rounds, strict=True)])
