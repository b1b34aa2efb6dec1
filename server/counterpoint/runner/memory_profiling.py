"""Checks that the weights fit in memory, and sizes the KV caches."""

import logging
from collections import Counter
from collections.abc import Collection, Mapping

import torch

from counterpoint.engine.config import EngineConfig
from counterpoint.errors import StartupError
from counterpoint.models.batch import SequenceInput
from counterpoint.models.causal_lm import CausalLM
from counterpoint.models.resources import get_free_memory

logger = logging.getLogger(__name__)

RESERVED_BYTES = 500_000_000  # for activations, logits, compilation and CUDA graphs
_HOST_MEMORY_FRACTION = 0.5  # main memory is shared with the machine's other processes
# The temporary tensors of synchronous sampling (contrastive scores, sorting and 64-bit noise) take
# this multiple of the size of the logits.
_NUM_LOGITS_COPIES = 12
# The GPU runner's `TokenHistory` has 4-byte token ids, and `2 * max_num_seqs` request slots.
_HISTORY_BYTES_PER_TOKEN = 8


def format_gigabytes(num_bytes: float) -> str:
    return f"{num_bytes / 1e9:.1f} GB"


def check_free_memory(required_bytes: Mapping[torch.device, int], subject: str, hint: str) -> None:
    for device, num_bytes in required_bytes.items():
        free_bytes = get_free_memory(device)
        if num_bytes + RESERVED_BYTES > free_bytes:
            raise StartupError(
                f"There is too little memory on {device}: {subject} would take "
                f"{format_gigabytes(num_bytes + RESERVED_BYTES)} including working memory, and "
                f"{format_gigabytes(free_bytes)} is free; {hint}."
            )


def determine_kv_cache_size(
    config: EngineConfig, models: Collection[CausalLM], max_num_seqs: int, token_budget: int
) -> tuple[int, int]:
    """Return the number of blocks in each model's KV cache, and the maximum sequence length."""
    context_length = min(model.config.max_model_len for model in models)
    max_model_len = config.max_model_len or context_length
    if max_model_len > context_length:
        raise StartupError(
            f"--max-model-len ({max_model_len}) exceeds the smallest model context of "
            f"{context_length} tokens; set it to {context_length} or less."
        )

    bytes_per_token: Counter[torch.device] = Counter()
    step_bytes: Counter[torch.device] = Counter()
    for model in models:
        bytes_per_token.update(model.kv_bytes_by_device)
        step_bytes.update(_profile_gpu_step(model, config.block_size, max_num_seqs, token_budget))
    for device in step_bytes:
        step_bytes[device] += _HISTORY_BYTES_PER_TOKEN * max_num_seqs * max_model_len
    num_tokens = config.kv_cache_tokens
    if num_tokens is None:
        num_tokens = max_num_seqs * max_model_len
        for device, num_bytes in bytes_per_token.items():
            available = _get_kv_cache_bytes(device, step_bytes[device], config)
            num_tokens = min(num_tokens, int(available / num_bytes))
        num_tokens = max(num_tokens, config.max_model_len or 1)
    num_blocks = -(-num_tokens // config.block_size)
    num_tokens = num_blocks * config.block_size
    cache_bytes = {device: num_bytes * num_tokens for device, num_bytes in bytes_per_token.items()}
    hint = "lower --kv-cache-tokens or --max-model-len"
    check_free_memory(Counter(cache_bytes) + step_bytes, f"a KV cache of {num_tokens} tokens", hint)

    if num_tokens < max_model_len:
        if config.max_model_len:
            raise StartupError(
                f"--max-model-len ({max_model_len}) exceeds the KV cache's {num_tokens} tokens."
            )
        logger.info(
            "The KV cache lowers the context from %d tokens to %d.", max_model_len, num_tokens
        )
    total_size = format_gigabytes(sum(cache_bytes.values()))
    logger.info("KV cache: %d tokens, up to %s.", num_tokens, total_size)
    return num_blocks, min(max_model_len, num_tokens)


def _get_kv_cache_bytes(device: torch.device, step_bytes: int, config: EngineConfig) -> float:
    """Return the memory for KV caches on `device`, if the largest step takes `step_bytes`."""
    available = get_free_memory(device) - RESERVED_BYTES - step_bytes
    if device.type != "cuda":
        return _HOST_MEMORY_FRACTION * available
    total = torch.cuda.mem_get_info(device)[1]
    unusable = (1 - config.gpu_memory_utilization) * total
    if available <= unusable:
        raise StartupError(
            f"--gpu-memory-utilization ({config.gpu_memory_utilization:g}) leaves no memory for "
            f"the KV cache on {device}, where {format_gigabytes(total - available)} of "
            f"{format_gigabytes(total)} is needed without it; raise it, lower --max-batch, or set "
            "--kv-cache-tokens."
        )
    return available - unusable


def _profile_gpu_step(
    model: CausalLM, block_size: int, max_num_seqs: int, token_budget: int
) -> dict[torch.device, int]:
    """Return the bytes that the largest step takes on each GPU, beyond weights and KV cache."""
    if model.device.type != "cuda":
        return {}
    # If `num_rows` exceeds `max_model_len`, it is split into sequences that share one block table.
    num_rows = token_budget + max_num_seqs
    length = min(num_rows, model.config.max_model_len)
    block_table = range(-(-length // block_size))
    inputs = [SequenceInput([0] * length, 0, block_table, length)] * -(-num_rows // length)
    inputs.append(SequenceInput([0], 0, block_table))  # compiles decode attention for large batches
    kv_cache = model.create_kv_cache(len(block_table), block_size)
    initial_bytes = {}
    for device in model.kv_bytes_by_device:
        torch.cuda.reset_peak_memory_stats(device)
        initial_bytes[device] = torch.cuda.memory_allocated(device)
    logits = model.compute_logits(model.forward(inputs, kv_cache)[:max_num_seqs])
    peak_bytes = Counter({logits.device: _NUM_LOGITS_COPIES * logits.nbytes})
    for device, num_bytes in initial_bytes.items():
        peak_bytes[device] += torch.cuda.max_memory_allocated(device) - num_bytes
    return peak_bytes
