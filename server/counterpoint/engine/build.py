"""Loads the models, and assembles an engine from its configuration."""

import logging
from collections import Counter
from collections.abc import Mapping

import torch

from counterpoint.backends.load_config import LoadConfig, LoadedModel
from counterpoint.engine.config import (
    CPU_MAX_NUM_SEQS,
    GPU_MAX_NUM_SEQS,
    EngineConfig,
    ModelSource,
)
from counterpoint.engine.engine import Engine
from counterpoint.engine.protocol import AMATEUR, EXPERT, EngineLimits
from counterpoint.models.loader import Checkpoint
from counterpoint.models.resources import (
    get_cpu_count,
    get_free_memory,
    resolve_device,
    set_num_threads,
)
from counterpoint.runner.factory import create_runner
from counterpoint.runner.memory_profiling import (
    RESERVED_BYTES,
    check_free_memory,
    determine_kv_cache_size,
    format_gigabytes,
)
from counterpoint.scheduling.scheduler import Scheduler

logger = logging.getLogger(__name__)

_MAX_WEIGHT_MEMORY_FRACTION = 0.85  # of one GPU; a larger model is split across all GPUs


@torch.inference_mode()
def load_engine(config: EngineConfig) -> Engine:
    set_num_threads(get_cpu_count())
    load_configs = {name: _create_load_config(s, config) for name, s in config.models.items()}
    if AMATEUR in load_configs:
        # The amateur has few of the weights, but in int8 it causes about half of the score error.
        load_configs[AMATEUR] = load_configs[AMATEUR].with_at_least_16_bits()
    loaded = _load_models(load_configs, config)
    models = {name: loaded_model.model for name, loaded_model in loaded.items()}

    logger.info("Warming up. The first start on a machine also compiles the kernels.")
    is_gpu = load_configs[EXPERT].use_cuda_backend
    max_num_seqs = config.max_num_seqs or (GPU_MAX_NUM_SEQS if is_gpu else CPU_MAX_NUM_SEQS)
    token_budget = config.max_num_batched_tokens or min(
        model.max_num_batched_tokens for model in models.values()
    )
    num_blocks, max_model_len = determine_kv_cache_size(
        config, models.values(), max_num_seqs, token_budget
    )
    vocab_size = min(config.vocab_size, *(model.config.vocab_size for model in models.values()))
    eos_token_ids = config.eos_token_ids | loaded[EXPERT].eos_token_ids
    limits = EngineLimits(
        models=frozenset(models),
        vocab_size=vocab_size,
        max_model_len=max_model_len,
        eos_token_ids=frozenset(id_ for id_ in eos_token_ids if 0 <= id_ < vocab_size),
        num_blocks=num_blocks,
        block_size=config.block_size,
        degraded_models=frozenset(
            name
            for name, model in models.items()
            if load_configs[name].use_cuda_backend and not model.uses_cuda_backend
        ),
    )
    runner, limits = create_runner(config, loaded, limits, max_num_seqs, token_budget)
    scheduler = Scheduler(limits, runner.capabilities, max_num_seqs, config.template_prefix_ids)
    return Engine(limits, scheduler, runner)


def _create_load_config(source: ModelSource, config: EngineConfig) -> LoadConfig:
    device = resolve_device(source.device)
    checkpoint = Checkpoint.from_name(source.name, source.kwargs)
    load_config = LoadConfig.from_checkpoint(
        checkpoint, device, config.weights, config.kernels, config.emulate_gpu
    )
    if source.device is None and torch.cuda.device_count() > 1:
        max_bytes = _MAX_WEIGHT_MEMORY_FRACTION * get_free_memory(device)
        if load_config.weight_bytes > max_bytes:
            return load_config.with_auto_device_map()
    return load_config


def _load_models(
    load_configs: Mapping[str, LoadConfig], config: EngineConfig
) -> dict[str, LoadedModel]:
    weight_bytes: Counter[torch.device] = Counter()
    for load_config in load_configs.values():
        if not load_config.has_device_map:
            weight_bytes[load_config.device] += load_config.weight_bytes
    check_free_memory(weight_bytes, "the weights", "choose smaller models or narrower --weights")

    # Draft with an int8 copy of the expert (one byte per parameter) only if it takes less than a
    # third of the memory that is left for the KV cache.
    expert = load_configs[EXPERT]
    spare_bytes = get_free_memory(expert.device) - weight_bytes[expert.device] - RESERVED_BYTES
    use_quantized_draft = (
        config.speculation == "auto" and 3 * expert.checkpoint.num_parameters < spare_bytes
    )
    loaded = {}
    for name, load_config in load_configs.items():
        location = (
            "the devices of a device_map" if load_config.has_device_map else load_config.device
        )
        logger.info("Loading the %s, %s, on %s.", name, load_config.checkpoint.name, location)
        loaded[name] = load_config.load_model(
            use_quantized_draft and name == EXPERT, config.enforce_eager
        )
    if draft_model := loaded[EXPERT].quantized_draft_model:
        logger.info(
            "Drafting with an int8 copy of the expert (%s; --speculation off disables it).",
            format_gigabytes(draft_model.weight_bytes),
        )
    return loaded
