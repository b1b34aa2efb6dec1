"""The data that passes between the scheduler and a model runner. All of it can be pickled.

A request has several sequences, which are always listed in this order: the expert's, one for each
term, and then possibly one for an amateur that only drafts.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from counterpoint.engine.protocol import (
    EngineCoreRequest,
    FinishReason,
    Logprobs,
    SamplingStats,
    TokenExplanation,
)

# By model: (source, target) KV slots to copy, in order.
type KVCopies = dict[str, list[tuple[int, int]]]


class RunnerCapabilities(NamedTuple):
    """What the scheduler must know about its model runner."""

    max_num_batched_tokens: int  # prefill tokens for each model in one step
    # `BatchPlanner` documents the next two fields.
    prefill_budget_divisor: int = 16
    attention_breakeven_tokens: int = 4096
    max_deferred_tokens: int = 1  # a term's sequence may have this many uncomputed tokens
    overlaps_steps: bool = False  # step N+1 is scheduled before the output of step N is read
    max_draft_batch_size: int = 0  # 0 disables speculative decoding
    max_draft_slots: int = 0  # for one request in one step
    has_tree_drafts: bool = False  # a tree may need more slots than the request has tokens left


class NewRequestData(NamedTuple):
    request: EngineCoreRequest
    has_draft_only_seq: bool


class PrefillChunk(NamedTuple):
    """Tokens whose KV is computed without sampling. They never include a sequence's last token."""

    request_id: int
    model: str
    token_ids: Sequence[int]
    start: int
    block_table: Sequence[int]
    # For prompt logprobs: the tokens that the chunk's last `len(logprob_token_ids)` rows predict.
    logprob_token_ids: Sequence[int] = ()
    num_top_logprobs: int = 0


class DecodeRequest(NamedTuple):
    """A request, or one beam, that samples after this step's prefill chunks.

    With overlapping steps, `num_computed_tokens` excludes the step in flight, and the block tables
    have slots for that step's tokens.
    """

    request_id: int
    num_computed_tokens: list[int]  # by sequence
    block_tables: list[Sequence[int]]  # by sequence
    num_draft_slots: int = 0  # lookahead KV slots for draft tokens, in each sequence
    beam_token_ids: Sequence[int] | None = None  # a beam's output so far


@dataclass(slots=True)
class SchedulerOutput:
    finished_request_ids: list[int] = field(default_factory=list)  # since the previous step
    new_requests: list[NewRequestData] = field(default_factory=list)
    kv_copies: KVCopies = field(default_factory=dict)  # before any forward pass
    prefills: list[PrefillChunk] = field(default_factory=list)
    decodes: list[DecodeRequest] = field(default_factory=list)
    prompt_only_request_ids: list[int] = field(default_factory=list)  # they finish in this step

    @property
    def is_empty(self) -> bool:
        return not (self.prefills or self.decodes or self.prompt_only_request_ids)


class SampledTokens(NamedTuple):
    token_ids: tuple[int, ...] = ()  # only the last may end the output
    num_computed_tokens: Sequence[int] = ()  # by sequence, after this step
    logprobs: tuple[Logprobs, ...] = ()
    explanations: tuple[TokenExplanation, ...] = ()
    failure: FinishReason | None = None  # if it is set, there are no tokens


class BeamContinuation(NamedTuple):
    score: float  # of this token alone
    token_id: int
    logprobs: Logprobs | None


@dataclass(slots=True)
class ModelRunnerOutput:
    """A model runner's results for one step. Each dictionary is keyed by request id."""

    sampled: dict[int, SampledTokens] = field(default_factory=dict)
    # Each value lists the best continuations of every beam. It is empty if any score is NaN.
    beam_continuations: dict[int, list[list[BeamContinuation]]] = field(default_factory=dict)
    prompt_logprobs: dict[int, list[Logprobs]] = field(default_factory=dict)
    stats: SamplingStats = field(default_factory=SamplingStats)
