"""Under random load, steps read the correct KV slots and requests get their expected outputs."""

from collections import Counter

import pytest

from counterpoint.engine.protocol import IterationStats, StepOutputs
from tests.scheduling.fake_runner import InjectedError
from tests.scheduling.simulation import CAPABILITIES, run_simulation

NUM_SEEDS = 25


class EngineWithoutTorch:
    """A substitute for `Engine` that needs no torch. Its calls are ordered as in `Engine.step`."""

    def __init__(self, limits, scheduler, runner):
        self.limits = limits
        self.scheduler = scheduler
        self.runner = runner
        self._in_flight = None

    @property
    def has_work(self):
        return self.scheduler.has_unfinished_requests or self._in_flight is not None

    def step(self):
        scheduled = self.scheduler.schedule()
        outputs = StepOutputs([], IterationStats())
        try:
            self.runner.execute_model(scheduled)
            if self._in_flight:
                outputs = self._finish_in_flight_step()
            if not scheduled.is_empty:
                self._in_flight = scheduled, self.runner.sample_tokens()
                if not self.runner.capabilities.overlaps_steps:
                    outputs = self._finish_in_flight_step()
        except InjectedError:
            failure_outputs = self.scheduler.fail_step(scheduled)
            if self._in_flight:
                outputs = self._finish_in_flight_step()
            outputs.outputs.extend(failure_outputs)
        return outputs

    def _finish_in_flight_step(self):
        (scheduled, wait_for_output), self._in_flight = self._in_flight, None
        try:
            return self.scheduler.update_from_output(scheduled, wait_for_output())
        except InjectedError:
            return StepOutputs(self.scheduler.fail_step(scheduled), IterationStats())


@pytest.mark.parametrize("failure_rate", [0, 0.02])
@pytest.mark.parametrize("capabilities", CAPABILITIES.values(), ids=CAPABILITIES)
def test_random_requests_get_their_expected_outputs_and_free_every_block(
    capabilities, failure_rate
):
    event_counts = Counter()
    for seed in range(NUM_SEEDS):
        event_counts += run_simulation(EngineWithoutTorch, capabilities, seed, failure_rate)

    expected_events = {
        *("cache_hit", "prefill_continuation", "kv_copy", "beam_decode"),
        *("prompt_only", "prompt_scoring", "preemption", "suspension"),
        *("abort", "stop", "length"),
    }
    if capabilities.max_draft_slots:  # a draft-only sequence can always be deferred
        expected_events |= {"accepted_draft", "deferred_sequence"}
    if capabilities.overlaps_steps:
        expected_events.add("overlapping_decode")
    if failure_rate:
        expected_events.add("error")
    assert event_counts.keys() == expected_events
