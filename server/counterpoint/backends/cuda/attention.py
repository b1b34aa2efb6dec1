"""Launches the paged attention kernels for one layer."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from counterpoint.backends.cuda import attention_kernels as kernels
from counterpoint.backends.cuda.layout import TileSizes
from counterpoint.backends.cuda.transfer import use_device
from counterpoint.models.config import ModelConfig

_PROGRAMS_PER_MULTIPROCESSOR = 8  # decode contexts are split until the grid is this large
_MAX_SPLITS = 32
_HEADS_PER_PROGRAM = 16
_HOPPER_SHARED_MEMORY = 227 * 1024


class KernelConfig(NamedTuple):
    block_m: int  # queries per program; a query is a (row, head) pair
    block_n: int  # keys per loop iteration
    num_warps: int
    num_stages: int


class AttentionConfig(NamedTuple):
    """The launch parameters for one model on one kind of GPU."""

    model_config: ModelConfig
    decode: KernelConfig
    prefill: KernelConfig
    target_num_programs: int

    @property
    def tile_sizes(self) -> TileSizes:
        group_size = self.model_config.num_heads // self.model_config.num_kv_heads
        return TileSizes(self.decode.block_m // group_size, self.prefill.block_m // group_size)


class DeviceLimits(NamedTuple):
    shared_memory_bytes: int  # for one program
    num_multiprocessors: int


def get_device_limits(device: torch.device) -> DeviceLimits:
    if device.type != "cuda":  # Triton's interpreter
        return DeviceLimits(0, 1)
    properties = torch.cuda.get_device_properties(device)
    return DeviceLimits(properties.shared_memory_per_block_optin, properties.multi_processor_count)


def select_attention_config(
    model_config: ModelConfig, dtype: torch.dtype, limits: DeviceLimits
) -> AttentionConfig:
    # 16 is the minimum size of a `tl.dot` dimension.
    min_block_m = max(16, next_power_of_2(model_config.num_heads // model_config.num_kv_heads))
    has_large_heads = next_power_of_2(model_config.head_dim) * dtype.itemsize > 256
    block_n = 32 if has_large_heads else 64
    prefill = KernelConfig(max(64, min_block_m), block_n, 4, 2)
    if limits.shared_memory_bytes >= _HOPPER_SHARED_MEMORY and not has_large_heads:
        prefill = KernelConfig(128, 64, 8, 3)
    decode = KernelConfig(min_block_m, block_n, 4, 2)
    target_num_programs = _PROGRAMS_PER_MULTIPROCESSOR * limits.num_multiprocessors
    return AttentionConfig(model_config, decode, prefill, target_num_programs)


class AttentionParams(NamedTuple):
    """The settings of one attention layer."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    head_norm_weights: Tensor | None = None  # [2 (query, key), head dim], for RMSNorm
    head_norm_eps: float = 0.0


@dataclass(frozen=True)
class PagedAttention:
    """Attention for one batch. Decoder layers receive it as `paged`."""

    config: AttentionConfig
    kv_caches: list[Tensor]  # by layer: [2 (key, value), slots, KV heads, head dim]
    page_size: int  # tokens per KV cache block; `block` in the kernels means a Triton block
    metadata: dict[torch.device, Tensor]  # a copy on each device that has layers
    num_decode_tiles: int
    num_prefill_tiles: int = 0

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor,
        scale: float, window: int | None, softcap: float | None,
    ) -> Tensor:  # fmt: skip
        """Compute attention for an unfused transformers layer.

        The inputs are [1, heads, rows, head dim], and the result is [1, rows, heads, head dim].
        """
        qkv = torch.cat([heads[0].transpose(0, 1) for heads in (query, key, value)], dim=1)
        params = AttentionParams(scale, window, softcap)
        with use_device(qkv.device):  # a device_map does not set the current device
            return self.attend_packed(layer, qkv.contiguous(), params)[None]

    def attend_packed(
        self,
        layer: int,
        qkv: Tensor,
        params: AttentionParams,
        rotary: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """Store the new keys and values, and return the attention output [rows, heads, head dim].

        `qkv` is the output of a fused QKV projection.
        """
        model_config, metadata = self.config.model_config, self.metadata[qkv.device]
        key_cache, value_cache = self.kv_caches[layer]
        num_heads, num_kv_heads = model_config.num_heads, model_config.num_kv_heads
        num_rows, head_dim = len(qkv), model_config.head_dim
        block_d = max(16, next_power_of_2(head_dim))
        query = qkv.new_empty((num_rows, num_heads, head_dim))
        cos, sin = (angles.contiguous() for angles in rotary) if rotary else (None, None)
        num_head_blocks = cdiv(num_heads + 2 * num_kv_heads, _HEADS_PER_PROGRAM)
        kernels.store_kv_cache[num_rows, num_head_blocks](
            metadata, qkv, query, key_cache, value_cache, cos, sin,
            params.head_norm_weights, params.head_norm_eps,
            num_heads, num_kv_heads, head_dim, 0 if cos is None else cos.shape[-1],
            params.head_norm_weights is not None, self.page_size, _HEADS_PER_PROGRAM, block_d,
        )  # fmt: skip

        def launch_attention(
            is_prefill: bool, tiles: range, output: Tensor, lse: Tensor | None = None
        ) -> None:
            config = self.config.prefill if is_prefill else self.config.decode
            num_splits = 1 if lse is None else lse.shape[-1]
            kernels.paged_attention[len(tiles) * num_kv_heads, num_splits](
                metadata, query, key_cache, value_cache, output, lse,
                float(params.scale), tiles.start,
                num_kv_heads, num_heads // num_kv_heads, head_dim, self.page_size,
                params.window or 0, float(params.softcap or 0), is_prefill, lse is not None,
                config.block_m, config.block_n, block_d,
                num_warps=config.num_warps, num_stages=config.num_stages,
            )  # fmt: skip

        output = torch.empty_like(query)
        decode_tiles = range(self.num_decode_tiles)
        prefill_tiles = range(decode_tiles.stop, decode_tiles.stop + self.num_prefill_tiles)
        max_splits = min(_MAX_SPLITS, len(key_cache) // self.config.decode.block_n)
        num_splits = min(self.config.target_num_programs // (num_rows * num_kv_heads), max_splits)
        if decode_tiles and num_splits > 1:
            lse = query.new_empty((num_rows, num_heads, num_splits), dtype=torch.float32)
            partial_outputs = lse.new_empty((*lse.shape, head_dim))
            launch_attention(False, decode_tiles, partial_outputs, lse)
            # This also writes the rows of prefill tiles, so it must precede their launch.
            kernels.merge_attention_splits[(num_rows * num_heads,)](
                partial_outputs, lse, output, num_splits, head_dim, _MAX_SPLITS, block_d,
            )  # fmt: skip
        elif decode_tiles:
            launch_attention(False, decode_tiles, output)
        if prefill_tiles:
            launch_attention(True, prefill_tiles, output)
        return output
