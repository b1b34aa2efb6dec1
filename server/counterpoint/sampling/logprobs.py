"""The log-probabilities that are reported to clients."""

import torch
from torch import Tensor

_MIN_LOGPROB = -9999.0  # JSON has no -inf

type TopLogprobs = tuple[tuple[int, float], ...]  # (token id, log-probability), highest first


def gather_logprobs(
    logits: Tensor, token_ids: Tensor, num_top: int, vocab_size: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the logprobs of `token_ids` [rows, n], and the `num_top` highest with their ids."""
    logprobs = logits.log_softmax(dim=-1)
    top_values, top_ids = logprobs[:, :vocab_size].topk(min(num_top, vocab_size))
    return _clamp_logprobs(logprobs.gather(1, token_ids)), _clamp_logprobs(top_values), top_ids


def to_logprob_lists(
    values: Tensor, top_values: Tensor, top_ids: Tensor
) -> list[tuple[list[float], TopLogprobs]]:
    """Convert the result of `gather_logprobs` to Python values, with one entry for each row."""
    row_tuples = zip(values.tolist(), top_ids.tolist(), top_values.tolist(), strict=True)
    return [
        (logprobs, tuple(zip(ids, top_logprobs, strict=True)))
        for logprobs, ids, top_logprobs in row_tuples
    ]


def _clamp_logprobs(logprobs: Tensor) -> Tensor:
    return torch.nan_to_num(logprobs, _MIN_LOGPROB).clamp(min=_MIN_LOGPROB)
