"""Tests for the metrics, against hand-computed values and SciPy's bootstrap."""

import math

import numpy as np
import pytest
from scipy import stats

from counterpoint.evaluation.metrics import Estimate, compute_metrics, compute_text_statistics
from counterpoint.evaluation.prompts import Prompt
from counterpoint.evaluation.results import Scorer
from counterpoint.evaluation.runs import Run, Sample


def test_statistics_are_summed_over_texts_before_dividing():
    samples = [Sample("a b a b a b", 6, 6, -6.0), Sample("a b\nc d e", 2, 2, -10.0), Sample("")]
    metrics = compute_metrics([compute_text_statistics(sample, None, None) for sample in samples])
    assert {name: values[0] for name, values in metrics.items()} == pytest.approx(
        {
            # The product of distinct / total n-gram counts for n = 2, 3 and 4.
            "diversity": 100 * (2 + 4) / (5 + 4) * (2 + 3) / (4 + 3) * (2 + 2) / (3 + 2),
            "repetition": 100 / 5,
            "perplexity": math.exp(16 / 8),
            "words": 11 / 3,
        }
    )


def test_the_confidence_interval_agrees_with_scipy():
    similarities = np.random.default_rng(1).normal(0.5, 0.2, 60)
    statistics = [compute_text_statistics(Sample("a"), None, value) for value in similarities]
    actual = Estimate.from_bootstrap(compute_metrics(statistics)["coherence"])
    expected = stats.bootstrap([similarities], np.mean, method="percentile", random_state=2)
    assert actual.value == pytest.approx(similarities.mean())
    assert (actual.low, actual.high) == pytest.approx(expected.confidence_interval, abs=0.005)


def test_differences_are_paired_by_prompt():
    scorer = Scorer([Prompt("a")] * 20, encoder_name=None)
    baseline_result, longer_result = (
        scorer.score_run("", {}, Run([Sample("w " * (5 * i + offset), 1) for i in range(20)], 1.0))
        for offset in (0, 1)
    )
    assert baseline_result.metrics["words"].high > longer_result.metrics["words"].low
    assert vars(longer_result.differences["words"]) == pytest.approx(
        {"value": 1, "low": 1, "high": 1}
    )
