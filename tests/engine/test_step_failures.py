"""`Engine.step` recovers from a failure in any call to its runner, even with a step in flight."""

import pytest

from counterpoint.engine.engine import Engine
from tests.scheduling.simulation import CAPABILITIES, run_simulation


@pytest.mark.parametrize(
    "capabilities_name", ["chain drafts", "overlapping", "overlapping with chain drafts"]
)
def test_a_failure_ends_only_the_requests_of_its_step(capabilities_name):
    # 0.04 is the simulated runner's failure rate. `run_simulation` checks each request's outputs.
    event_counts = [
        run_simulation(Engine, CAPABILITIES[capabilities_name], seed, 0.04) for seed in range(40)
    ]
    assert any(counts["error"] for counts in event_counts)
