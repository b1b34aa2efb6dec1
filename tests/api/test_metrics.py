"""The metrics agree with the responses."""

import re
from dataclasses import replace
from pathlib import Path

import prometheus_client

from counterpoint.engine.protocol import SchedulerStats
from counterpoint.frontend.metrics import EngineGauges, Histogram
from tests.api.harness import COMPLETIONS_PATH, PROMPT


def test_token_and_request_counters_agree_with_the_response(contrastive_server):
    before = contrastive_server.get_metrics()
    usage = contrastive_server.create_completion(n=2, max_tokens=5, ignore_eos=True).usage
    increases = contrastive_server.get_metrics() - before
    assert increases["generation_tokens_total"] == usage.completion_tokens == 10
    assert increases["prompt_tokens_total"] == 2 * usage.prompt_tokens
    assert increases["inter_token_latency_seconds_count"] == 8
    for timing in "request_queue_time", "time_to_first_token", "e2e_request_latency":
        assert increases[f"{timing}_seconds_count"] == 2
    assert increases["request_success_total length"] == 2
    assert increases[f"http_requests_total {COMPLETIONS_PATH} 200"] == 1


def test_a_request_that_ends_at_a_stop_string_counts_as_a_success(contrastive_server):
    stop, before = contrastive_server.generate_text(max_tokens=1), contrastive_server.get_metrics()
    contrastive_server.create_completion(max_tokens=100, stop=stop, ignore_eos=True)
    finish_metrics = [
        name
        for name in contrastive_server.get_metrics() - before
        if re.match("request_(succ|fail)", name)
    ]
    assert finish_metrics == ["request_success_total stop"]


def test_the_contrastive_metrics_agree_with_the_oracle(contrastive_server, oracle):
    prompt = oracle.tokenizer.encode(PROMPT)
    output = oracle.generate_token_ids(prompt, 6, alpha=0.5)
    expert_probs = oracle.compute_logprobs(prompt + output[:-1])[-6:].exp()
    before = contrastive_server.get_metrics()
    contrastive_server.create_completion(max_tokens=6, ignore_eos=True, contrastive={"alpha": 0.5})
    increases = contrastive_server.get_metrics() - before
    assert increases["plausible_tokens_count"] == 6
    assert increases["plausible_tokens_sum"] == sum(
        (row >= 0.5 * row.max()).sum() for row in expert_probs
    )
    differs_from_top_1 = [
        row.argmax() != token for row, token in zip(expert_probs, output, strict=True)
    ]
    assert increases["contrast_overrides_total"] == sum(differs_from_top_1)


def test_unknown_paths_and_models_add_no_series(contrastive_server):
    def send_unknown_requests(name):
        contrastive_server.http.get(f"/{name}")
        contrastive_server.http.get(f"/v1/models/{name}")
        contrastive_server.post(COMPLETIONS_PATH, model=name)
        return contrastive_server.get_metrics().keys()

    assert send_unknown_requests("first") == send_unknown_requests("second")


def test_the_histogram_equals_that_of_prometheus_client():
    histogram = Histogram("x", "", [1, 2.5])
    reference_histogram = prometheus_client.Histogram(
        "counterpoint_x", "", buckets=[1, 2.5], registry=None
    )
    for value, count in (0.5, 1), (1, 3), (2, 2), (9, 1):
        histogram.observe(value, count)
        for _ in range(count):
            reference_histogram.observe(value)
    [actual], [expected] = histogram.collect(), reference_histogram.collect()
    assert actual.samples == [
        sample for sample in expected.samples if not sample.name.endswith("_created")
    ]


def test_kernel_fallback_is_1_only_for_a_model_that_failed_the_self_test(contrastive_server):
    limits = replace(contrastive_server.llm.model.limits, degraded_models=frozenset({"amateur"}))
    families = EngineGauges(lambda: SchedulerStats(0, 0, {}), lambda: True, limits).collect()
    [samples] = [
        family.samples for family in families if family.name == "counterpoint_kernel_fallback"
    ]
    assert {sample.labels["model"]: sample.value for sample in samples} == {
        "amateur": 1,
        "expert": 0,
    }


def test_the_monitoring_page_names_every_metric(contrastive_server):
    monitoring_docs = (Path(__file__).parents[2] / "docs" / "monitoring.md").read_text()
    names = re.findall(r"# TYPE counterpoint_(\w+)", contrastive_server.http.get("/metrics").text)
    assert names
    assert [name for name in names if f"`{name}`" not in monitoring_docs] == []
