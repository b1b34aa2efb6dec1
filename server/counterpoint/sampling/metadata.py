"""The inputs of the sampler other than logits, and helpers that move them to a device."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from counterpoint.sampling.config import SamplerConfig


@dataclass(slots=True)
class SamplingContext:
    """Everything but logits that determines the token at one output position."""

    config: SamplerConfig
    prompt_token_ids: Sequence[int]
    output_token_ids: Sequence[int]
    draft_token_ids: Sequence[int] = ()  # treated as if appended to `output_token_ids`
    temperature: float = 0.0
    suppressed_token_ids: Collection[int] = ()
    grammar_bitmask: bytes | None = None  # a set bit allows a token; little-endian

    @property
    def output_position(self) -> int:
        return len(self.output_token_ids) + len(self.draft_token_ids)


def to_device_column(values: Iterable[float], like: Tensor, dtype: type = np.float32) -> Tensor:
    """Return `values` as a [rows, 1] tensor on the device of `like`."""
    return torch.from_numpy(np.fromiter(values, dtype)[:, None]).to(like.device, non_blocking=True)


def select_rows(tensor: Tensor, rows: list[int]) -> Tensor:
    """Return `tensor[rows]` without synchronizing, and without a copy if `rows` is every row."""
    if rows == list(range(len(tensor))):
        return tensor
    return tensor.index_select(0, to_device_column(rows, tensor, np.int64)[:, 0])
