"""Runs a step to completion, with sampling driven from the host."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from counterpoint.execution.draft_tree import ROOT, DraftTree
from counterpoint.execution.forward_context import ForwardContext
from counterpoint.execution.full_scores import compute_full_scores
from counterpoint.execution.logits_batch import LogitsBatch
from counterpoint.execution.request_state import RequestState
from counterpoint.sampling.metadata import select_rows
from counterpoint.sampling.sampler import FAILED_TOKEN_ID
from counterpoint.scheduling.output import (
    BeamContinuation,
    DecodeRequest,
    KVCopies,
    ModelRunnerOutput,
    SampledTokens,
)
from counterpoint.spec_decode.decoder import SpeculativeDecoder
from counterpoint.spec_decode.verifier import TreeVerifier, VerificationResult


def run_synchronous_step(
    context: ForwardContext,
    states: Mapping[int, RequestState],
    decodes: Sequence[DecodeRequest],
    speculative_decoder: SpeculativeDecoder | None = None,
) -> ModelRunnerOutput:
    """Run the prefill chunks of `context`, and sample for `decodes`."""
    trees: list[DraftTree] = []
    beam_trees: list[DraftTree] = []
    for decode in decodes:
        state, is_beam = states[decode.request_id], decode.beam_token_ids is not None
        if decode.beam_token_ids is not None:
            state = state.create_beam(decode.beam_token_ids)
        state.update_sequences(decode)
        (beam_trees if is_beam else trees).append(DraftTree(state))

    output = ModelRunnerOutput(prompt_logprobs=context.prompt_logprobs, stats=context.stats)
    results: list[VerificationResult] = []
    if speculative_decoder and any(decode.num_draft_slots for decode in decodes):
        results = speculative_decoder.decode_tokens(context, trees)
    elif decodes:
        proposals = [(tree, (ROOT,)) for tree in trees + beam_trees]
        batch = LogitsBatch(context, proposals, has_beams=bool(beam_trees))
        batch.run_expert()
        if trees:
            results = TreeVerifier(batch, proposals[: len(trees)]).verify_trees()
        output.beam_continuations = _find_beam_continuations(batch, first_row=len(trees))
    context.run_remaining_prefills()

    kv_copies: KVCopies = {}
    for tree, result in zip(trees, results, strict=True):
        sampled = _commit_result(tree, result, context.models.block_size, kv_copies)
        output.sampled[tree.state.request.id] = sampled
    context.models.copy_kv_slots(kv_copies)
    return output


def _commit_result(
    tree: DraftTree, result: VerificationResult, block_size: int, kv_copies: KVCopies
) -> SampledTokens:
    state = tree.state
    if result.token_ids[-1] == FAILED_TOKEN_ID:
        return state.finish_with_failure()
    tree.commit_path(result.node, block_size, kv_copies)
    state.append_tokens(result.token_ids)
    num_computed_tokens = [seq.num_computed_tokens for seq in state.seqs]
    return SampledTokens(
        result.token_ids, num_computed_tokens, result.logprobs, result.explanations
    )


def _find_beam_continuations(
    batch: LogitsBatch, first_row: int
) -> dict[int, list[list[BeamContinuation]]]:
    rows_by_request_id: defaultdict[int, list[int]] = defaultdict(list)
    for row in range(first_row, len(batch.states)):
        rows_by_request_id[batch.states[row].request.id].append(row)
    return {id_: _find_top_continuations(batch, rows) for id_, rows in rows_by_request_id.items()}


def _find_top_continuations(batch: LogitsBatch, rows: list[int]) -> list[list[BeamContinuation]]:
    """Return each beam's best continuations. `rows` index the beams of one search in `batch`."""
    state = batch.states[rows[0]]
    assert state.request.beams
    scores = compute_full_scores(batch, rows).scores
    if scores.isnan().any():
        return []
    # One extra continuation for each stop token, so that `width` continuations are not stop tokens.
    num_continuations = min(state.request.beams.width + len(state.stop_token_ids), scores.shape[1])
    top_scores, top_ids = (tensor.tolist() for tensor in scores.topk(num_continuations))
    logprobs = None
    if (num_top := state.request.logprobs) is not None:
        raw_logits = select_rows(batch.raw_logits, rows)
        logprobs = batch.context.compute_logprobs(raw_logits, top_ids, num_top)
    return [
        [
            BeamContinuation(score, top_ids[beam][rank], logprobs[beam][rank] if logprobs else None)
            for rank, score in enumerate(beam_scores)
            if score > -math.inf
        ]
        for beam, beam_scores in enumerate(top_scores)
    ]
