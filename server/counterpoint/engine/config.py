"""The engine's configuration."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Weights = Literal["auto", "fp32", "fp16", "int8"]
Speculation = Literal["auto", "off"]

CPU_MAX_NUM_SEQS = 64
GPU_MAX_NUM_SEQS = 256


@dataclass(frozen=True)
class ModelSource:
    """A hub id or a directory, with arguments for `from_pretrained`."""

    name: str
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    device: str | None = None  # None selects the GPU if there is one


@dataclass(frozen=True)
class EngineConfig:
    """The engine's settings. A size that is None is derived from models, device and free memory."""

    models: Mapping[str, ModelSource]  # by name: EXPERT, AMATEUR if any, and the --aux models
    vocab_size: int  # one past the tokenizer's highest id
    unused_ids: frozenset[int] = frozenset()  # ids below `vocab_size` that have no token
    eos_token_ids: frozenset[int] = frozenset()  # the generation config's ids are added to these
    template_prefix_ids: tuple[int, ...] = ()  # the chat template's tokens before user text
    weights: Weights = "auto"
    speculation: Speculation = "auto"
    kv_cache_tokens: int | None = None
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None  # prefill tokens for each model in one step
    block_size: int = 16
    kernels: bool = True  # False selects the reference backend
    enforce_eager: bool = False  # do not capture CUDA graphs
    async_scheduling: bool = True  # on a GPU, launch step N+1 before step N's tokens are read
    gpu_memory_utilization: float = 0.9  # the fraction of each GPU's memory that may be in use
    emulate_gpu: bool = False  # run the GPU path on a CPU; requires TRITON_INTERPRET=1
