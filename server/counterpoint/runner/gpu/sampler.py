"""Launches the sampling kernels, from parameters that are stored by request slot."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from triton import next_power_of_2

from counterpoint.backends.cuda.transfer import copy_to_device
from counterpoint.models.batch import IntArray
from counterpoint.runner.gpu import sampler_kernels as kernels
from counterpoint.runner.gpu.input_batch import GrammarBitmask, RequestSlotParams
from counterpoint.runner.gpu.token_history import TokenHistory
from counterpoint.sampling.penalties import clamp_repetition_penalty
from counterpoint.sampling.sampler import MAX_TEMPERATURE

SCAN_BLOCK = 8192  # for passes over the vocabulary
CANDIDATE_BLOCK = 2048  # for passes over the plausible tokens
_PENALTY_BLOCK = 512
_NEUTRAL_PENALTIES = (1, 0, 0)  # the repetition penalty multiplies, and the other two subtract

_DRAFT_OFFSET = kernels.DRAFT_OFFSET.value
_TEMPERATURE = kernels.TEMPERATURE.value
_PENALTIES = slice(kernels.REPETITION_PENALTY.value, kernels.NUM_FLOAT_PARAMS.value)


class SamplingMetadata(NamedTuple):
    """The sampler's per-step inputs, with one entry for each row of the expert's logits."""

    slots: IntArray  # request slots (not KV slots): rows of `TokenHistory`
    draft_offsets: IntArray  # the number of draft tokens that precede the sampled one
    output_positions: IntArray
    term_addresses: IntArray  # [rows, terms]: the address of a row of float32 logits, or 0
    term_weights: NDArray[np.float32]  # [rows, terms]


class Sampler:
    """Applies the logits processors, computes contrastive scores and samples, on the device."""

    def __init__(self, history: TokenHistory, vocab_size: int, unused_ids: frozenset[int]) -> None:
        self._history, self._device = history, history.device
        self._vocab_size = vocab_size
        self._unused_ids = copy_to_device(np.fromiter(unused_ids, np.int64), self._device)
        self._bit_shifts = torch.arange(32, dtype=torch.int32, device=self._device)
        num_request_slots = len(history.lengths)
        self._int_params = np.zeros((num_request_slots, kernels.NUM_INT_PARAMS.value), np.int64)
        self._float_params = np.zeros(
            (num_request_slots, kernels.NUM_FLOAT_PARAMS.value), np.float32
        )
        # Requests with a logit bias, min_tokens or a temperature schedule need host processing.
        self._needs_host_processing = np.zeros(num_request_slots, np.bool_)
        self._params_by_slot: dict[int, RequestSlotParams] = {}

    def add_requests(self, requests: Sequence[RequestSlotParams]) -> None:
        for request in requests:
            slot, sampling = request.slot, request.sampling
            self._int_params[slot] = (
                slot,
                0,
                sampling.rng_key,
                min(sampling.top_k, self._vocab_size),
            )
            self._float_params[slot] = (
                _compute_log(request.alpha),
                request.base_weight,
                _get_scaled_temperature(request, 0),
                sampling.top_p,
                _compute_log(sampling.min_p),
                clamp_repetition_penalty(sampling.repetition_penalty),
                sampling.presence_penalty,
                sampling.frequency_penalty,
            )
            self._needs_host_processing[slot] = bool(
                sampling.logit_bias or request.min_tokens or sampling.temperature_schedule
            )
            self._params_by_slot[slot] = request

    def sample_draft_tokens(self, logits: Tensor, slots: IntArray, draft_offset: int) -> None:
        """Store one draft token in each request's history, using that request's Gumbel noise."""
        int_params = self._int_params[slots]
        int_params[:, _DRAFT_OFFSET] = draft_offset
        param_tables = (
            copy_to_device(table, self._device) for table in (int_params, self._float_params[slots])
        )
        self._launch_sampling(logits, None, *param_tables)

    def apply_grammar_bitmask(self, logits: Tensor, rows: IntArray, mask: GrammarBitmask) -> None:
        bits = copy_to_device(mask.bitmask, self._device)[:, :, None] >> self._bit_shifts
        is_suppressed = (bits & 1).flatten(1)[:, : self._vocab_size] == 0
        indices, logits = copy_to_device(rows, self._device), logits[:, : self._vocab_size]
        masked = logits.index_select(0, indices).masked_fill_(is_suppressed, -torch.inf)
        logits.index_copy_(0, indices, masked)

    def process_logits(self, logits: Tensor, metadata: SamplingMetadata) -> tuple[Tensor, Tensor]:
        """Apply penalties and biases in place. Return the parameter tables for `sample_tokens`."""
        slots = metadata.slots
        int_params = np.concatenate([self._int_params[slots], metadata.term_addresses], axis=1)
        float_params = np.concatenate([self._float_params[slots], metadata.term_weights], axis=1)
        int_params[:, _DRAFT_OFFSET] = metadata.draft_offsets
        biases: dict[int, float] = {}  # by index into the flattened logits
        for row in np.flatnonzero(self._needs_host_processing[slots]).tolist():
            request = self._params_by_slot[slots[row]]
            position = int(metadata.output_positions[row])
            float_params[row, _TEMPERATURE] = _get_scaled_temperature(request, position)
            start = row * logits.shape[1]
            biases.update((start + token, bias) for token, bias in request.sampling.logit_bias)
            if position < request.min_tokens:
                biases.update((start + token, -math.inf) for token in request.all_stop_token_ids)
        param_tables = (
            copy_to_device(int_params, self._device),
            copy_to_device(float_params, self._device),
        )

        history = self._history
        if (float_params[:, _PENALTIES] != _NEUTRAL_PENALTIES).any():
            kernels.apply_penalties[(len(logits),)](
                logits, torch.zeros_like(logits, dtype=torch.int32),
                *param_tables, metadata.term_weights.shape[1],
                history.token_ids, history.token_ids.shape[1], history.lengths,
                logits.shape[1], _PENALTY_BLOCK,
            )  # fmt: skip
        if biases:
            indices = copy_to_device(np.fromiter(biases, np.int64), self._device)
            values = copy_to_device(np.fromiter(biases.values(), np.float32), self._device)
            logits.view(-1).index_add_(0, indices, values)
        if len(self._unused_ids):
            logits.index_fill_(1, self._unused_ids, -torch.inf)
        return param_tables

    def sample_tokens(
        self, logits: Tensor, param_tables: tuple[Tensor, Tensor], results: Tensor
    ) -> None:
        """Fill `results`, as [3, rows], with token ids, plausible token counts and `is_override`.

        `is_override` is 1 if the best score is not that of the expert's top-1 token.
        """
        self._launch_sampling(logits, results, *param_tables)

    def _launch_sampling(
        self, logits: Tensor, results: Tensor | None, int_params: Tensor, float_params: Tensor
    ) -> None:
        scores = logits.new_empty((len(logits), self._vocab_size))
        history, max_block = self._history, next_power_of_2(self._vocab_size)
        kernels.sample_tokens[(len(logits),)](
            logits, torch.empty_like(scores, dtype=torch.int32), scores, results,
            int_params, float_params, int_params.shape[1] - kernels.NUM_INT_PARAMS.value,
            history.token_ids, history.token_ids.shape[1], history.lengths,
            logits.shape[1], self._vocab_size, results is None,
            min(SCAN_BLOCK, max_block), min(CANDIDATE_BLOCK, max_block), num_warps=16,
        )  # fmt: skip


def _compute_log(value: float) -> float:
    return math.log(value) if value > 0 else -math.inf


def _get_scaled_temperature(request: RequestSlotParams, output_position: int) -> float:
    temperature = request.sampling.get_temperature(output_position)
    return min(temperature / request.score_scale, MAX_TEMPERATURE)
