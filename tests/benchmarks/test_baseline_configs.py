"""The configurations selected for OpenVINO and llama.cpp."""

import pytest

from benchmarks.baselines import baseline_configs, openvino
from benchmarks.report import EXPERT_ONLY_BASELINES
from benchmarks.workloads import STORY, WORKLOADS


@pytest.fixture(autouse=True)
def simulate_installation_on_a_bf16_cpu(monkeypatch):
    for config_class in baseline_configs.OpenVINOConfig, baseline_configs.LlamaCppConfig:
        monkeypatch.setattr(config_class, "is_installed", lambda *_: True)
    monkeypatch.setattr(openvino, "get_default_compute_dtype", lambda: "bf16")


@pytest.mark.parametrize("engine", EXPERT_ONLY_BASELINES)
def test_every_weight_dtype_and_concurrency_has_a_config(engine):
    for workload in WORKLOADS.values():
        for weight_dtype in workload.weight_dtypes:
            for num_clients in 1, 2, 16:
                assert baseline_configs.get_installed_configs(
                    engine, workload, weight_dtype, num_clients
                )


def test_float32_weights_always_use_float32_arithmetic():
    configs = baseline_configs.get_installed_configs(
        "openvino", STORY, "fp32", 16, include_all=True
    )
    assert len(configs) > 2
    assert all(config.description.startswith("f32 arithmetic") for config in configs)
