"""Penalties, biases and masks. They apply to the expert's logits before the plausibility test."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from counterpoint.sampling.metadata import SamplingContext, to_device_column

MAX_LOGIT = 1e30  # above any real logit, and low enough that a sum of several stays finite


def clamp_repetition_penalty(penalty: float) -> float:
    return min(max(penalty, 1 / MAX_LOGIT), MAX_LOGIT)


def apply_penalties(logits: Tensor, contexts: Sequence[SamplingContext]) -> None:
    """Apply penalties, biases and token masks in place, to contiguous `logits` [rows, vocab]."""
    # Both are keyed by index into the flattened logits.
    repetition_penalties: dict[int, float] = {}
    logit_deltas: dict[int, float] = {}
    for row, context in enumerate(contexts):
        config, row_start = context.config, row * logits.shape[1]
        if not (config.has_logit_adjustments or context.suppressed_token_ids):
            continue
        generated_ids = context.output_token_ids, context.draft_token_ids
        if config.repetition_penalty != 1:
            penalty = clamp_repetition_penalty(config.repetition_penalty)
            seen_ids = set(chain(context.prompt_token_ids, *generated_ids))
            repetition_penalties.update((row_start + token_id, penalty) for token_id in seen_ids)
        if config.presence_penalty or config.frequency_penalty:
            for token_id, count in Counter(chain(*generated_ids)).items():
                delta = -config.presence_penalty - count * config.frequency_penalty
                logit_deltas[row_start + token_id] = delta
        for token_id, bias in config.logit_bias:
            logit_deltas[row_start + token_id] = logit_deltas.get(row_start + token_id, 0) + bias
        for token_id in context.suppressed_token_ids:
            logit_deltas[row_start + token_id] = -torch.inf

    flat_logits = logits.view(-1)
    if repetition_penalties:
        indices = to_device_column(repetition_penalties, logits, np.int64)
        penalties = to_device_column(repetition_penalties.values(), logits)
        raw_logits = flat_logits[indices]
        penalized = torch.where(raw_logits > 0, raw_logits / penalties, raw_logits * penalties)
        flat_logits[indices] = penalized.clamp(-MAX_LOGIT, MAX_LOGIT)
    if logit_deltas:
        indices = to_device_column(logit_deltas, logits, np.int64)
        flat_logits[indices] += to_device_column(logit_deltas.values(), logits)
    apply_grammar_bitmask(logits, contexts)


def apply_grammar_bitmask(logits: Tensor, contexts: Sequence[SamplingContext]) -> None:
    """Set the logits of the tokens that a row's grammar does not allow to -inf, in place."""
    bitmasks = {
        row: context.grammar_bitmask
        for row, context in enumerate(contexts)
        if context.grammar_bitmask is not None
    }
    if not bitmasks:
        return
    packed = np.frombuffer(b"".join(bitmasks.values()), np.uint8).reshape(len(bitmasks), -1)
    is_suppressed = np.zeros(logits.shape, np.bool_)
    is_suppressed[list(bitmasks)] = np.unpackbits(packed, 1, logits.shape[1], "little") == 0
    mask = torch.from_numpy(is_suppressed).to(logits.device, non_blocking=True)
    logits.masked_fill_(mask, -torch.inf)
