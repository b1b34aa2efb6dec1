"""The stream of updates to a submitted request, which an entry point awaits."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from counterpoint.errors import EngineError, RequestError
from counterpoint.frontend.output_collector import RequestOutputCollector
from counterpoint.frontend.output_processor import OutputProcessor

if TYPE_CHECKING:  # it imports transformers
    from counterpoint.frontend.choice_state import ChoiceState


class RequestStream:
    """Applies the engine's outputs to a request's choices, in the consumer's task."""

    def __init__(
        self,
        choices: Sequence[ChoiceState],
        collector: RequestOutputCollector,
        output_processor: OutputProcessor,
    ) -> None:
        self._unfinished_choices = {choice.request.id: choice for choice in choices}
        self._collector = collector
        self._output_processor = output_processor

    @property
    def is_finished(self) -> bool:
        return not self._unfinished_choices

    async def wait_until_accepted(self) -> None:
        """Wait until the request's grammar, if it has one, has compiled.

        Raises `RequestError` if the grammar cannot be enforced.
        """
        await self._collector.wait_until_accepted()

    async def wait_until_finished(self) -> None:
        while self._unfinished_choices:
            await self.wait_for_updates()

    async def wait_for_updates(self) -> Collection[ChoiceState]:
        """Return the choices that have new tokens.

        The result is empty after a heartbeat interval without any output.
        """
        updated_choices = {}
        for output in await self._collector.get_outputs():
            choice = self._unfinished_choices.get(output.request_id)
            if choice is None:
                continue  # generated after a stop string
            if output.finish_reason == "error":
                raise EngineError("The model failed while generating; the log has the cause.")
            if output.finish_reason == "grammar":
                raise RequestError(
                    "The regex or schema became too complex to enforce; simplify it."
                )
            choice.add_engine_output(output)
            if choice.is_finished:
                del self._unfinished_choices[output.request_id]
                # The engine does not detect stop strings, so it may still be generating.
                self._output_processor.finish_sequence(output.request_id, "stop")
            updated_choices[output.request_id] = choice
        return updated_choices.values()
