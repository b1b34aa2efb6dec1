"""Lists each row's plausible tokens, so that scoring and sampling skip the other tokens.

These functions read logits on the host, so their tensors must be on the CPU.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from counterpoint.sampling.contrast import compute_plausibility_threshold
from counterpoint.sampling.metadata import to_device_column

MAX_CANDIDATES = 1024
_PADDING = -1


def find_plausible_tokens(logits: Tensor, alphas: Sequence[float]) -> list[list[int] | None]:
    """Return each row's plausible token ids, or None if it has none or over MAX_CANDIDATES."""
    num_rows, vocab_size = logits.shape
    thresholds = compute_plausibility_threshold(logits, to_device_column(alphas, logits))
    flat_indices = np.flatnonzero(logits.numpy() >= thresholds.numpy())
    row_starts = np.searchsorted(flat_indices, np.arange(num_rows + 1) * vocab_size).tolist()
    return [
        (flat_indices[start:end] - row * vocab_size).tolist()
        if 0 < end - start <= MAX_CANDIDATES
        else None
        for row, (start, end) in enumerate(pairwise(row_starts))
    ]


def gather_candidates(
    logits: Tensor, rows: list[int], candidate_ids: Sequence[list[int]]
) -> tuple[Tensor, Tensor]:
    """Return `candidate_ids` as a padded tensor, and their logits. Padding is id 0 at -inf."""
    padded_ids = np.full((len(rows), max(map(len, candidate_ids))), _PADDING)
    for target, token_ids in zip(padded_ids, candidate_ids, strict=True):
        target[: len(token_ids)] = token_ids
    values = logits.numpy()[np.array(rows)[:, None], padded_ids]
    values = np.where(padded_ids == _PADDING, -np.inf, values)
    return torch.from_numpy(padded_ids.clip(min=0)), torch.from_numpy(values)
