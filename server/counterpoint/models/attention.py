"""Registers an attention implementation with transformers that delegates to `PagedAttention`."""

from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface

ATTN_IMPLEMENTATION = "counterpoint"


class PagedAttention(Protocol):
    """The `paged` argument of a forward pass through transformers' decoder layers."""

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor,
        scale: float, sliding_window: int | None, softcap: float | None, /,
    ) -> Tensor:  # fmt: skip
        """Map [1, heads, rows, head dim] to [1, rows, heads, head dim], and store the new KV."""


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _compute_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    paged: PagedAttention,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """This is excluded from `torch.compile`, so one compilation serves every layer and batch."""
    return paged.attend(module.layer_idx, query, key, value, scaling, sliding_window, softcap), None


AttentionInterface.register(ATTN_IMPLEMENTATION, _compute_attention)
