"""Estimates how often each kind of draft token is accepted."""

from collections.abc import Hashable

from counterpoint.execution.request_state import RequestState

_PRIOR_WEIGHT = 4  # in observations
_EMA_WINDOW = 200  # in observations


class AcceptanceRateEstimator:
    """An exponential moving average of the acceptance rate for each bucket of draft tokens."""

    def __init__(self) -> None:
        # By bucket key: (accepted token count, total token count), both decayed.
        self._counts: dict[Hashable, tuple[float, float]] = {}

    def estimate_rate(
        self, bucket_key: Hashable, prior: float, prior_weight: float = _PRIOR_WEIGHT
    ) -> float:
        num_accepted, num_total = self._counts.get(bucket_key, (0.0, 0.0))
        return (num_accepted + prior_weight * prior) / (num_total + prior_weight)

    def record_outcome(self, bucket_key: Hashable, is_accepted: bool) -> None:
        num_accepted, num_total = self._counts.get(bucket_key, (0.0, 0.0))
        decay = 1 - 1 / _EMA_WINDOW
        self._counts[bucket_key] = num_accepted * decay + is_accepted, num_total * decay + 1


def get_request_class(state: RequestState) -> Hashable:
    """Return a low-cardinality key that groups requests with similar acceptance rates."""
    sampling, draft_seq = state.request.sampling, state.draft_seq
    # The total term weight, in steps of 1/3. With `alpha` >= 0.5, few tokens are plausible, so the
    # terms rarely change the sampled token.
    contrast_level = round(3 * sum(map(abs, state.term_weights))) if sampling.alpha < 0.5 else 0
    has_full_prompt = bool(
        draft_seq and len(draft_seq.token_ids) == len(state.expert_seq.token_ids)
    )
    is_random = sampling.get_temperature(len(state.output_token_ids)) > 0.5
    return contrast_level, has_full_prompt, is_random
