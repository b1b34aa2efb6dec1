"""A GPU runner that fails its startup self-test is replaced, and the fallback is reported."""

from unittest import mock

import pytest

from counterpoint.runner.cpu_runner import CpuModelRunner
from counterpoint.runner.gpu.sampler import Sampler
from counterpoint.runner.gpu.token_history import TokenHistory
from tests import oracle
from tests.devices import requires_interpreter
from tests.engine.engine_helpers import create_contrastive_request, create_engine, run_to_completion
from tests.runner.gpu_engine_helpers import load_emulated_model
from tests.tiny import VOCAB_SIZE


@requires_interpreter
@pytest.mark.parametrize(
    ("owner", "method"),
    [(TokenHistory, "update_input_ids_and_positions"), (Sampler, "add_requests")],
)
def test_a_failed_self_test_falls_back_to_the_cpu_runner(owner, method, caplog):
    with (
        mock.patch.object(owner, method),
        mock.patch("counterpoint.backends.load_config.load_cuda_model", load_emulated_model),
    ):
        engine, models = create_engine(emulate_gpu=True)
    assert isinstance(engine.runner, CpuModelRunner)
    assert engine.limits.degraded_models == {"expert", "amateur"}
    [message] = [record.message for record in caplog.records if record.levelname == "ERROR"]
    assert "failed its self-test" in message
    request = create_contrastive_request(0, [5, 6], 4)
    [result] = run_to_completion(engine, [request])
    assert result.token_ids == oracle.generate_greedy(models, request, VOCAB_SIZE)
