"""The GPU executor's input for one step."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from counterpoint.models.batch import SequenceInput
from counterpoint.sampling.config import SamplerConfig

NOT_A_TERM = -1


@dataclass(frozen=True, slots=True)
class RequestSlotParams:
    """The parameters and tokens of a request, uploaded when it takes a request slot."""

    slot: int  # the request's row in the executor's per-request tables; not a KV slot
    token_ids: Sequence[int]  # the expert's prompt, then the output so far
    num_prompt_tokens: int
    max_num_tokens: int  # num_prompt_tokens + max_tokens
    sampling: SamplerConfig
    # The largest absolute weight in the score. `base_weight` and the term weights are already
    # divided by it, and the sampler divides temperatures by it too.
    score_scale: float = 1.0
    base_weight: float = 1.0
    alpha: float = 0.0
    min_tokens: int = 0
    all_stop_token_ids: frozenset[int] = frozenset()  # suppressed until `min_tokens`
    num_logprobs: int | None = None


class DecodeInput(NamedTuple):
    """The input of one decoding sequence: its last token, then its request's draft tokens."""

    request_index: int  # into `InputBatch.slots`
    term_index: int  # or NOT_A_TERM, for the expert's sequence and for one that only drafts
    weight: float
    last_token_id: int
    position: int  # of `last_token_id`
    block_table: Sequence[int]


@dataclass(slots=True)
class InputBatch:
    """One step's work.

    Token counts and positions exclude the tokens that the previous step is still sampling. The
    executor corrects them on the device, and block tables have KV slots for those tokens.
    """

    new_requests: list[RequestSlotParams] = field(default_factory=list)
    # One entry for each request that samples in this step.
    slots: list[int] = field(default_factory=list)
    num_tokens: list[int] = field(default_factory=list)  # the expert's prompt plus the output
    num_draft_tokens: list[int] = field(default_factory=list)  # 0, or the step's draft length
    # Keyed by model name. For the expert, entry `i` is the expert sequence of request `i`. Term
    # sequences that also run on the expert model come after those.
    decodes: dict[str, list[DecodeInput]] = field(default_factory=dict)
    prefills: dict[str, list[SequenceInput]] = field(default_factory=dict)
    # The sequences that propose draft tokens: the amateur's, or the expert's for n-gram lookup.
    draft_inputs: list[DecodeInput] = field(default_factory=list)


class GrammarBitmask(NamedTuple):
    request_indices: list[int]  # these requests have no draft tokens
    bitmask: NDArray[np.int32]  # one row for each request; a set bit allows a token
