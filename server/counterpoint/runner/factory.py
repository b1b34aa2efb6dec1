"""Allocates the KV caches, and selects the model runner for the loaded models."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import replace

from counterpoint.backends.load_config import LoadedModel
from counterpoint.engine.config import EngineConfig
from counterpoint.engine.protocol import EXPERT, EngineLimits
from counterpoint.execution.forward_context import ModelSet, ModelState
from counterpoint.models.causal_lm import CausalLM
from counterpoint.runner.cpu_runner import CpuModelRunner, warm_up_speculative_decoder
from counterpoint.runner.interface import ModelRunner
from counterpoint.scheduling.output import RunnerCapabilities

logger = logging.getLogger(__name__)

# For an 8B model on a GPU, attention costs as much as the linear layers at about this position.
_GPU_ATTENTION_BREAKEVEN_TOKENS = 32768


def create_runner(
    config: EngineConfig,
    loaded: Mapping[str, LoadedModel],
    limits: EngineLimits,
    max_num_seqs: int,
    token_budget: int,
) -> tuple[ModelRunner, EngineLimits]:
    """Return the runner, and `limits` with its `degraded_models` updated.

    If the GPU runner fails its self-test, a `CpuModelRunner` runs every model, and all of them
    count as degraded.
    """
    models = {name: loaded_model.model for name, loaded_model in loaded.items()}
    states = {}
    for name, model in models.items():
        states[name] = ModelState(
            model, model.create_kv_cache(limits.num_blocks, limits.block_size)
        )
        model.capture_graphs(states[name].kv_cache)
    unused_token_ids = frozenset(id_ for id_ in config.unused_ids if id_ < limits.vocab_size)
    model_set = ModelSet(
        states, limits.block_size, limits.vocab_size, unused_token_ids, limits.eos_token_ids
    )

    capabilities = RunnerCapabilities(token_budget)
    if models[EXPERT].uses_cuda_backend:
        # With a `prefill_budget_divisor` of 1, one prompt may take the whole token budget.
        capabilities = RunnerCapabilities(token_budget, 1, _GPU_ATTENTION_BREAKEVEN_TOKENS)
    speculate = config.speculation == "auto"
    if _supports_gpu_runner(models.values()):
        from counterpoint.runner.gpu_runner import GpuModelRunner  # it requires Triton

        try:
            runner = GpuModelRunner(
                model_set, capabilities, max_num_seqs, limits.max_model_len,
                speculate, config.async_scheduling,
            )  # fmt: skip
            return runner, limits
        except Exception as error:
            model_set.check_devices()
            logger.error(
                "The GPU runner failed its self-test: %r. Falling back to synchronous sampling, "
                "which is slower.",
                error,
            )
            limits = replace(limits, degraded_models=limits.models)
    draft_model = loaded[EXPERT].quantized_draft_model
    decoder = warm_up_speculative_decoder(models, draft_model, limits.block_size, speculate)
    return CpuModelRunner(model_set, capabilities, decoder), limits


def _supports_gpu_runner(models: Collection[CausalLM]) -> bool:
    """Return whether every model uses the CUDA backend, and all are on one device."""
    devices = {device for model in models for device in model.kv_bytes_by_device}
    return len(devices) == 1 and all(model.uses_cuda_backend for model in models)
