"""Only serializable data passes between the scheduler and a model runner."""

import pytest

from tests.engine.engine_helpers import create_engine, run_to_completion
from tests.engine.serialization_helpers import (
    SMALL_KV_CACHE,
    create_mixed_requests,
    run_with_pickling,
)


@pytest.mark.parametrize("draft_strategy", ["amateur_tree", "int8_chain"])
def test_the_cpu_runner_gives_identical_results_from_pickled_messages(draft_strategy):
    requests, matchers = create_mixed_requests(12)
    expected = run_to_completion(create_engine()[0], requests, matchers=matchers)
    engine, _ = create_engine(draft_strategy=draft_strategy, **SMALL_KV_CACHE)
    assert run_with_pickling(engine, requests, matchers) == expected
