"""One step of the engine: schedule, execute, update."""

import logging
from collections.abc import Sequence

import torch
from llguidance import LLMatcher

from counterpoint.engine.protocol import (
    EngineCoreOutput,
    EngineCoreRequest,
    EngineLimits,
    IterationStats,
    StepOutputs,
)
from counterpoint.runner.interface import ModelRunner, WaitForOutput
from counterpoint.scheduling.output import SchedulerOutput
from counterpoint.scheduling.scheduler import Scheduler

logger = logging.getLogger(__name__)


class Engine:
    def __init__(self, limits: EngineLimits, scheduler: Scheduler, runner: ModelRunner) -> None:
        self.limits = limits
        self.scheduler = scheduler
        self.runner = runner
        self._in_flight: tuple[SchedulerOutput, WaitForOutput] | None = None

    @property
    def has_work(self) -> bool:
        return self.scheduler.has_unfinished_requests or self._in_flight is not None

    def add_requests(
        self, requests: Sequence[EngineCoreRequest], matcher: LLMatcher | None = None
    ) -> None:
        """Add the sequences of one API request. `matcher` is their compiled grammar."""
        self.scheduler.add_requests(requests)
        if matcher:
            for request in requests:
                self.runner.add_grammar(request.id, matcher)

    def abort_request(self, request_id: int) -> None:
        self.scheduler.finish_request(request_id)

    @torch.inference_mode()
    def step(self) -> StepOutputs:
        """Run one step. If the runner overlaps steps, return the previous step's outputs."""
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
        except Exception:
            failure_outputs = self._fail_step(scheduled)
            if self._in_flight:  # the scheduler must never be two steps ahead of its outputs
                outputs = self._finish_in_flight_step()
            outputs.outputs.extend(failure_outputs)
        return outputs

    def _finish_in_flight_step(self) -> StepOutputs:
        assert self._in_flight
        (scheduled, wait_for_output), self._in_flight = self._in_flight, None
        try:
            return self.scheduler.update_from_output(scheduled, wait_for_output())
        except Exception:
            return StepOutputs(self._fail_step(scheduled), IterationStats())

    def _fail_step(self, scheduled: SchedulerOutput) -> list[EngineCoreOutput]:
        """Log the current exception and fail the step's requests. Raise if the device failed."""
        logger.exception("A step failed. Its requests end with an error.")
        self.runner.check_device()
        return self.scheduler.fail_step(scheduled)
