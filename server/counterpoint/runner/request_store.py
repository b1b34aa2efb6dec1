"""A model runner's request states, synchronized with the scheduler."""

from llguidance import LLMatcher

from counterpoint.execution.grammar import Grammar
from counterpoint.execution.request_state import RequestState
from counterpoint.scheduling.output import SchedulerOutput


class RequestStore:
    def __init__(self, eos_token_ids: frozenset[int]) -> None:
        self.states: dict[int, RequestState] = {}  # by request id
        self._eos_token_ids = eos_token_ids
        self._unscheduled_grammars: dict[int, Grammar] = {}

    def add_grammar(self, request_id: int, matcher: LLMatcher) -> None:
        self._unscheduled_grammars[request_id] = Grammar(matcher)

    def update_requests(self, scheduled: SchedulerOutput) -> None:
        for request_id in scheduled.finished_request_ids:
            if self.states.pop(request_id, None) is None:
                self._unscheduled_grammars.pop(request_id, None)
        for data in scheduled.new_requests:
            grammar = self._unscheduled_grammars.pop(data.request.id, None)
            self.states[data.request.id] = RequestState(data, self._eos_token_ids, grammar)
