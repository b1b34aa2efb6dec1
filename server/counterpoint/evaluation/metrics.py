"""Text metrics and their bootstrap confidence intervals.

Each metric is a function of per-text statistics that are summed over the texts. A bootstrap
resample therefore only weights each text by the number of times that its prompt was drawn. All
methods use the same resamples, so their differences are paired.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from counterpoint.evaluation.answers import is_correct
from counterpoint.evaluation.runs import Sample

NUM_RESAMPLES = 2000

# [1 + NUM_RESAMPLES]: the value on the original prompts, then on each resample
type BootstrapValues = NDArray[np.float64]
type TextStatistics = Mapping[str, float]


@dataclass(frozen=True)
class Metric:
    heading: str
    decimal_places: int
    # Takes each statistic's sum over the texts, by name.
    formula: Callable[[Mapping[str, BootstrapValues]], BootstrapValues]


def _compute_distinct_fraction(sums: Mapping[str, BootstrapValues], n: int) -> BootstrapValues:
    return sums[f"num_distinct_{n}grams"] / sums[f"num_{n}grams"]


def _compute_diversity(sums: Mapping[str, BootstrapValues]) -> BootstrapValues:
    bigrams, trigrams, four_grams = (_compute_distinct_fraction(sums, n) for n in (2, 3, 4))
    return 100 * bigrams * trigrams * four_grams


METRICS = {
    "diversity": Metric("Diversity %", 1, _compute_diversity),
    "repetition": Metric(
        "Repetition %", 1, lambda sums: 100 * (1 - _compute_distinct_fraction(sums, 4))
    ),
    "coherence": Metric("Coherence", 2, lambda sums: sums["similarity"] / sums["num_similarities"]),
    "perplexity": Metric(
        "Perplexity", 1, lambda sums: np.exp(-sums["logprob"] / sums["num_scored_tokens"])
    ),
    "accuracy": Metric(
        "Accuracy %", 1, lambda sums: 100 * sums["num_correct"] / sums["num_answers"]
    ),
    "words": Metric("Words", 0, lambda sums: sums["num_1grams"] / sums["num_texts"]),
}


@dataclass(frozen=True)
class Estimate:
    """A point estimate and its 95% confidence interval. The fields are keys of results.json."""

    value: float
    low: float
    high: float

    @classmethod
    def from_bootstrap(cls, values: BootstrapValues) -> "Estimate":
        low, high = np.nanpercentile(values, [2.5, 97.5])
        return cls(float(values[0]), float(low), float(high))

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0


def compute_text_statistics(
    sample: Sample, answer: str | None, similarity: float | None
) -> TextStatistics:
    statistics = {
        "num_texts": 1,
        "num_scored_tokens": sample.num_scored_tokens,
        "logprob": sample.logprob,
    }
    words = sample.text.split()
    for n in range(1, 5):
        ngrams = [tuple(words[start : start + n]) for start in range(len(words) - n + 1)]
        statistics |= {f"num_{n}grams": len(ngrams), f"num_distinct_{n}grams": len(set(ngrams))}
    if answer is not None:
        statistics |= {"num_answers": 1, "num_correct": is_correct(sample.text, answer)}
    if similarity is not None:
        statistics |= {"num_similarities": 1, "similarity": similarity}
    return statistics


def compute_metrics(statistics_by_text: Sequence[TextStatistics]) -> dict[str, BootstrapValues]:
    """Return the bootstrap values of each metric whose point estimate is finite."""
    num_texts = len(statistics_by_text)
    probabilities = np.full(num_texts, 1 / num_texts)
    resample_counts = np.random.default_rng(0).multinomial(num_texts, probabilities, NUM_RESAMPLES)
    weights = np.vstack([np.ones(num_texts), resample_counts])  # [1 + NUM_RESAMPLES, num_texts]
    sums: dict[str, BootstrapValues] = defaultdict(lambda: np.zeros(len(weights)))
    for name in {name for statistics in statistics_by_text for name in statistics}:
        sums[name] = weights @ [statistics.get(name, 0) for statistics in statistics_by_text]
    with np.errstate(all="ignore"):
        metrics = {name: metric.formula(sums) for name, metric in METRICS.items()}
    return {name: values for name, values in metrics.items() if np.isfinite(values[0])}
