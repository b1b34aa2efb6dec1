"""Computes the metrics of each run, and their differences from the baseline, the first run."""

from collections.abc import Sequence
from dataclasses import dataclass

from counterpoint.evaluation.methods import RequestFields
from counterpoint.evaluation.metrics import (
    BootstrapValues,
    Estimate,
    compute_metrics,
    compute_text_statistics,
)
from counterpoint.evaluation.prompts import Prompt
from counterpoint.evaluation.runs import Run, Sample

REFERENCE_RESULT_NAME = "real text"


@dataclass(frozen=True)
class Result:
    """The metrics and texts of one method. The fields are keys of results.json."""

    name: str
    fields: RequestFields | None  # None for the reference continuations
    metrics: dict[str, Estimate]
    differences: dict[str, Estimate]  # from the baseline, paired by prompt
    tokens_per_second: float | None
    texts: list[str | None]  # one per prompt


class Scorer:
    """Converts each method's `Run` to a `Result`."""

    def __init__(self, prompts: Sequence[Prompt], encoder_name: str | None) -> None:
        self._prompts = prompts
        self._baseline_metrics: dict[str, BootstrapValues] | None = None
        self._encoder = None
        if encoder_name:
            # Imports torch, which `--help` does not need.
            from counterpoint.evaluation.coherence import SentenceEncoder

            self._encoder = SentenceEncoder(encoder_name)

    def score_run(self, method_name: str, fields: RequestFields, run: Run) -> Result:
        """Score `run`. The first run that is scored becomes the baseline."""
        metrics = self._compute_metrics(self._prompts, run.samples)
        baseline = self._baseline_metrics or {}
        self._baseline_metrics = self._baseline_metrics or metrics
        differences = {name: metrics[name] - baseline[name] for name in metrics if name in baseline}
        return Result(
            name=method_name,
            fields=fields,
            metrics=_compute_estimates(metrics),
            differences=_compute_estimates(differences),
            tokens_per_second=sum(sample.num_tokens for sample in run.samples) / run.seconds,
            texts=[sample.text for sample in run.samples],
        )

    def score_references(self) -> list[Result]:
        """Return one result for the reference continuations, or none if no prompt has one."""
        prompts = [prompt for prompt in self._prompts if prompt.reference]
        if not prompts:
            return []
        samples = [Sample(prompt.reference or "") for prompt in prompts]
        estimates = _compute_estimates(self._compute_metrics(prompts, samples))
        texts = [prompt.reference for prompt in self._prompts]
        return [Result(REFERENCE_RESULT_NAME, None, estimates, {}, None, texts)]

    def _compute_metrics(
        self, prompts: Sequence[Prompt], samples: Sequence[Sample]
    ) -> dict[str, BootstrapValues]:
        similarities: Sequence[float | None] = [None] * len(prompts)
        if self._encoder:
            similarities = self._encoder.compute_similarities(
                [prompt.text for prompt in prompts], [sample.text for sample in samples]
            )
        answers = [prompt.answer for prompt in prompts]
        return compute_metrics(list(map(compute_text_statistics, samples, answers, similarities)))


def _compute_estimates(metrics: dict[str, BootstrapValues]) -> dict[str, Estimate]:
    return {name: Estimate.from_bootstrap(values) for name, values in metrics.items()}
