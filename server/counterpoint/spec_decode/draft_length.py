"""Chooses the number of draft tokens for a GPU step, from acceptance rates and step latencies."""

from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

MAX_DRAFT_TOKENS = 7
_PRIOR_ACCEPTANCE_RATE = 0.5  # with the weight of one observation
# Observations decay at every step. The acceptance estimate of a request class that is no longer
# drafted therefore converges to the prior, until drafting is retried. Such retries are about 3% of
# the steps at batch size 1, and fewer in larger batches.
_DECAY = 0.98
_MIN_SPEEDUP = 1.03  # relative to not drafting, because both throughputs are estimates


@dataclass(frozen=True)
class StepLatencies:
    """The latencies of a step with no prefill at each of `row_counts`, including launch time."""

    row_counts: Sequence[int]
    step_seconds: Sequence[float]  # every model's forward pass, and sampling
    draft_seconds: Sequence[float]  # one draft pass; covers only the smaller `row_counts`


class DraftLengthPolicy:
    """Selects each step's draft length, and the request classes to draft for.

    A request class is a key that groups requests with similar acceptance rates.
    """

    def __init__(self, latencies: StepLatencies) -> None:
        self._latencies = latencies
        self.max_batch_size = latencies.row_counts[len(latencies.draft_seconds) - 1]
        # By request class: [accepted token count, verified token count].
        self._observations: dict[Hashable, list[float]] = {}

    def record_acceptance(
        self, request_class: Hashable, num_draft_tokens: int, num_accepted: int
    ) -> None:
        token_counts = self._observations.setdefault(request_class, [0.0, 0.0])
        token_counts[0] += num_accepted
        token_counts[1] += min(num_accepted + 1, num_draft_tokens)  # up to the first rejection

    def select_draft_length(
        self, batch_size: int, class_sizes: Mapping[Hashable, int]
    ) -> tuple[int, Collection[Hashable]]:
        """Return the draft length with the highest throughput, and the classes to draft for.

        `class_sizes` maps each request class to its number of requests that can be drafted. Call
        this once for each step.
        """
        for token_counts in self._observations.values():
            token_counts[:] = token_counts[0] * _DECAY, token_counts[1] * _DECAY
        row_counts, step_seconds = self._latencies.row_counts, self._latencies.step_seconds
        draft_seconds = self._latencies.draft_seconds
        draft_lengths = np.arange(1, MAX_DRAFT_TOKENS + 1)

        best_throughput = (
            _MIN_SPEEDUP * batch_size / np.interp(batch_size, row_counts, step_seconds)
        )
        best_length, best_classes = 0, []
        rates = Counter({key: self._estimate_acceptance_rate(key) for key in class_sizes})
        classes, num_drafted_requests = [], 0
        num_tokens = np.full(len(draft_lengths), float(batch_size))
        for request_class, rate in rates.most_common():
            classes.append(request_class)
            num_drafted_requests += class_sizes[request_class]
            num_tokens += class_sizes[request_class] * (rate**draft_lengths).cumsum()
            num_rows = batch_size + num_drafted_requests * draft_lengths
            seconds = np.interp(num_rows, row_counts, step_seconds, right=np.inf)
            seconds += draft_lengths * np.interp(
                num_drafted_requests, row_counts[: len(draft_seconds)], draft_seconds
            )
            throughputs = num_tokens / seconds
            if throughputs.max() > best_throughput:
                best_throughput = throughputs.max()
                best_length, best_classes = int(draft_lengths[throughputs.argmax()]), classes.copy()
        return best_length, best_classes

    def _estimate_acceptance_rate(self, request_class: Hashable) -> float:
        num_accepted, num_verified = self._observations.get(request_class, (0.0, 0.0))
        return (num_accepted + _PRIOR_ACCEPTANCE_RATE) / (num_verified + 1)
