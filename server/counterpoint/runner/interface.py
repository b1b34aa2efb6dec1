"""What the engine requires of a model runner."""

from collections.abc import Callable
from typing import Protocol

from llguidance import LLMatcher

from counterpoint.scheduling.output import ModelRunnerOutput, RunnerCapabilities, SchedulerOutput

# Blocks until the step has finished. It is called once, and in the order of the steps.
type WaitForOutput = Callable[[], ModelRunnerOutput]


class ModelRunner(Protocol):
    capabilities: RunnerCapabilities

    def add_grammar(self, request_id: int, matcher: LLMatcher) -> None:
        """Register a request's compiled grammar, before the request is first scheduled."""

    def execute_model(self, scheduled: SchedulerOutput) -> None:
        """Run or launch the forward passes. The previous step's output may still be unread."""

    def sample_tokens(self) -> WaitForOutput:
        """Complete the step. The previous step's output must have been read."""

    def check_device(self) -> None:
        """Raise if a device has an unrecoverable error."""
