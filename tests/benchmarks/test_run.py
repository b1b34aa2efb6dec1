"""`benchmarks.run` and its reports, with fake engines of known throughput."""

import json
import sys
from contextlib import nullcontext
from unittest.mock import Mock
from xml.etree import ElementTree

import pytest

from benchmarks import baselines, engines, result_store, run
from benchmarks.engines import EngineHandle, EngineVariant
from benchmarks.load import RoundMetrics
from benchmarks.roofline import Roofline
from benchmarks.workloads import BenchmarkError


def create_fake_engine(throughput, *, received_prompts=None, num_missing_tokens=0):
    def run_round(prompts, num_clients, max_tokens):
        if received_prompts is not None:
            received_prompts.extend(prompts)
        num_tokens = len(prompts) * max_tokens - num_missing_tokens
        return RoundMetrics(num_tokens, 30 * len(prompts), num_tokens / throughput)

    return EngineVariant(f"at {throughput}", lambda: nullcontext(EngineHandle(run_round)))


@pytest.fixture
def run_benchmark(monkeypatch, tmp_path):
    monkeypatch.setattr(Roofline, "measure_hardware", lambda: Roofline(1e10, 1e11))
    monkeypatch.setattr(result_store, "count_parameters", lambda model_name: 10**8)
    monkeypatch.setattr(baselines, "INSTALL_DIRECTORY", tmp_path / "not-installed")
    monkeypatch.setattr(engines, "create_counterpoint_config", lambda *_: create_fake_engine(60))
    monkeypatch.setattr(engines, "create_transformers_config", lambda _: create_fake_engine(20))

    def run_benchmark(*flags):
        run.main(["--workloads", "story", "--out", str(tmp_path), *flags])
        return json.loads((tmp_path / "results.json").read_text())

    return run_benchmark


def test_peer_speedup_uses_the_fastest_config_of_openvino_and_llama_cpp(
    run_benchmark, monkeypatch, tmp_path
):
    throughputs = {"openvino": [10, 40, 30], "llama.cpp": [35]}
    monkeypatch.setattr(
        run.baseline_configs,
        "get_installed_configs",
        lambda name, *_: [create_fake_engine(throughput) for throughput in throughputs[name]],
    )
    ratios = run_benchmark()["ratios"]
    assert len(ratios) == 6  # 3 weight dtypes * 2 client counts
    # "baseline" is the speedup over transformers, and "peers" that over OpenVINO or llama.cpp.
    assert ratios["story, int8, 16 clients"] == pytest.approx({"baseline": 3, "peers": 1.5})
    assert "1.50x" in (tmp_path / "results.md").read_text()
    assert "40.0" in ElementTree.parse(tmp_path / "chart.svg").getroot().itertext()


def test_missing_baselines_are_noted_and_skipped(run_benchmark):
    saved = run_benchmark("--weights", "auto", "--clients", "1")
    assert saved["ratios"] == {"story, fp32, 1 client": {"baseline": 3, "peers": None}}
    assert sum("benchmarks.baselines.install" in note for note in saved["notes"]) == 2


def test_every_engine_gets_the_same_prompts_once(run_benchmark, monkeypatch):
    counterpoint_prompts = []
    transformers_prompts = []
    monkeypatch.setattr(
        engines,
        "create_counterpoint_config",
        lambda *_: create_fake_engine(1, received_prompts=counterpoint_prompts),
    )
    monkeypatch.setattr(
        engines,
        "create_transformers_config",
        lambda _: create_fake_engine(1, received_prompts=transformers_prompts),
    )
    run_benchmark("--weights", "auto")
    assert counterpoint_prompts == transformers_prompts
    assert len(set(counterpoint_prompts)) == len(counterpoint_prompts)


def test_too_few_output_tokens_fail_the_run_and_other_results_are_saved(
    run_benchmark, monkeypatch, tmp_path
):
    monkeypatch.setattr(
        engines,
        "create_counterpoint_config",
        lambda *_: create_fake_engine(1, num_missing_tokens=1),
    )
    with pytest.raises(BenchmarkError, match="incomplete"):
        run_benchmark("--weights", "auto")
    assert "returned 127 tokens of 128" in (tmp_path / "results.md").read_text()


def test_an_interrupted_run_keeps_its_results_and_can_be_completed(
    run_benchmark, monkeypatch, tmp_path
):
    # The transformers engine starts once per client count, and its second start is interrupted.
    start_engine = Mock(side_effect=[create_fake_engine(20).start_engine(), KeyboardInterrupt])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            engines, "create_transformers_config", lambda _: EngineVariant("", start_engine)
        )
        run_benchmark()
    assert "60.0" in (tmp_path / "results.md").read_text()
    ratios = run_benchmark("--update", "--engines", "transformers")["ratios"]
    assert [ratio["baseline"] for ratio in ratios.values()] == pytest.approx([3] * 6)


def test_an_update_replaces_a_result_even_with_a_slower_one(run_benchmark, monkeypatch):
    run_benchmark()
    monkeypatch.setattr(engines, "create_counterpoint_config", lambda *_: create_fake_engine(40))
    ratios = run_benchmark("--update", "--engines", "counterpoint", "--weights", "int8")["ratios"]
    assert [ratio["baseline"] for ratio in ratios.values()] == pytest.approx([3, 3, 3, 3, 2, 2])


def test_update_with_different_prompts_is_rejected(run_benchmark):
    run_benchmark()
    with pytest.raises(BenchmarkError, match="prompts: held-out"):
        run_benchmark("--update", "--prompts", "tuning")


def test_server_startup_failure_includes_the_log_tail():
    command = [sys.executable, "-c", "raise SystemExit('No such model.')"]
    with (
        pytest.raises(BenchmarkError, match=r"did not start\.\s+No such model"),
        engines.run_server(command, chat=False, extra_body={}),
    ):
        pass


@pytest.mark.parametrize(
    ("num_clients", "min_seconds"), [(1, 0.64 + 63 * 0.4), (50, 32 + 63 * 1.0)]
)
def test_roofline_is_memory_bound_for_small_batches_and_compute_bound_for_large(
    num_clients, min_seconds
):
    # With 1e9 float32 weights, a forward pass reads for 0.4 s and computes for 0.02 s per token.
    metrics = RoundMetrics(
        num_output_tokens=64 * num_clients,
        num_prompt_tokens=32 * num_clients,
        seconds=2 * min_seconds,
    )
    utilization = Roofline(1e10, 1e11).compute_utilization(metrics, num_clients, 10**9, "fp32")
    assert utilization == pytest.approx(0.5)


def test_results_json_uses_the_public_keys(run_benchmark):
    saved = run_benchmark("--weights", "auto", "--clients", "1")
    assert " ".join(saved) == "plan ratios ceilings parameters notes results"
    assert " ".join(saved["ceilings"]) == "bytes_per_second flops"
    result = saved["results"][0]
    assert (
        " ".join(result)
        == "rate workload width clients engine settings samples peak_bytes steady_bytes"
    )
    assert (
        " ".join(result["samples"][0])
        == "tokens prompt_tokens seconds first_token inter_token longest_pause"
    )
