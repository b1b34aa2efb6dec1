"""`contrastive.explain`: the candidates for each token, as both endpoints serialize them."""

from typing import NotRequired, TypedDict

from counterpoint.entrypoints.http.openai.protocol import clamp_logprob
from counterpoint.outputs import Candidate, CompletionOutput


class CandidateEntry(TypedDict):
    token: str
    expert: float
    amateur: float | None
    score: float
    probability: float


class TokenEntry(TypedDict):
    token: str
    plausible: int
    candidates: list[CandidateEntry]


class ExplainField(TypedDict):
    explain: NotRequired[list[TokenEntry]]


def serialize_explanations(output: CompletionOutput) -> ExplainField:
    """Return a choice's `explain` field, or an empty dict if the request did not ask for it."""
    if output.explain is None:
        return {}
    entries: list[TokenEntry] = [
        {
            "token": explanation.token,
            "plausible": explanation.plausible,
            "candidates": [_serialize_candidate(candidate) for candidate in explanation.candidates],
        }
        for explanation in output.explain
    ]
    return {"explain": entries}


def _serialize_candidate(candidate: Candidate) -> CandidateEntry:
    return {
        "token": candidate.token,
        "expert": clamp_logprob(candidate.expert),
        "amateur": None if candidate.amateur is None else clamp_logprob(candidate.amateur),
        "score": clamp_logprob(candidate.score),
        "probability": candidate.probability,
    }
