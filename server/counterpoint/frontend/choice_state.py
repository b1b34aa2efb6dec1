"""The output state of one choice: detokenization, stop strings, parsing and log-probabilities."""

from collections import deque
from itertools import pairwise
from typing import NamedTuple

from counterpoint.engine import protocol
from counterpoint.engine.protocol import EngineCoreOutput, EngineCoreRequest
from counterpoint.outputs import (
    Candidate,
    CompletionOutput,
    FinishReason,
    Logprob,
    TokenExplanation,
    TokenLogprobs,
    ToolCall,
)
from counterpoint.text.detokenizer import Detokenizer, TokenSpan
from counterpoint.text.output_parser import ChatOutputParser
from counterpoint.text.vocabulary import Vocabulary


class EchoedPrompt(NamedTuple):
    """A prompt that is returned before the output."""

    text: str
    spans: list[TokenSpan]


class ChoiceState:
    """Accumulates the engine outputs of one choice, and converts them to `CompletionOutput`s.

    A stream calls `take_output` after each update; other consumers call it once, at the end.
    """

    def __init__(
        self,
        index: int,
        request: EngineCoreRequest,
        vocabulary: Vocabulary,
        detokenizer: Detokenizer,
        *,
        echo: EchoedPrompt | None = None,
        parser: ChatOutputParser | None = None,
        is_json: bool = False,
    ) -> None:
        self.index = index
        self.request = request
        self.is_finished = False
        self.num_cached_tokens = 0
        self._vocabulary = vocabulary
        self._detokenizer = detokenizer
        self._echo = echo
        self._parser = parser
        self._is_json = is_json
        self._matched_stop = False  # it generated EOS, a stop token or a stop string
        self._is_first_output = True
        # These three hold what `take_output` has not returned yet. With `score_prompt`, `_logprobs`
        # starts with the prompt's logprobs, of which the first is None.
        self._token_ids: list[int] = []
        self._logprobs: deque[protocol.Logprobs | None] = deque([None] * request.score_prompt)
        self._explanations: deque[protocol.TokenExplanation] = deque()

    @property
    def num_output_tokens(self) -> int:
        return self._detokenizer.num_tokens

    def add_engine_output(self, output: EngineCoreOutput) -> None:
        self.num_cached_tokens = self.num_cached_tokens or output.num_cached_tokens
        self._logprobs += output.prompt_logprobs + output.logprobs
        self._explanations += output.explanations
        stop_token_index = len(output.token_ids) - 1 if output.finish_reason == "stop" else None
        for index, token_id in enumerate(output.token_ids):
            self._token_ids.append(token_id)
            self._detokenizer.add_token(token_id, skip_text=index == stop_token_index)
            if self._detokenizer.matched_stop_string:
                break
        self._matched_stop = self._detokenizer.matched_stop_string or output.finish_reason == "stop"
        self.is_finished = self._matched_stop or output.finish_reason is not None

    def take_output(self) -> CompletionOutput:
        """Return what has been generated since the previous call."""
        text, spans = self._detokenizer.pop_text(final=self.is_finished)
        token_ids, self._token_ids = self._token_ids, []
        explanations = None
        if self.request.explain:
            explanations = [self._take_explanation(span) for span in spans]
        if self._echo:
            spans = [span._replace(offset=span.offset + len(self._echo.text)) for span in spans]
            if self._is_first_output:
                text, spans = self._echo.text + text, self._echo.spans + spans
        self._is_first_output = False
        logprobs = None
        if self.request.logprobs is not None:
            logprobs = [self._take_logprobs(span) for span in spans]
        reasoning = ""
        tool_calls: list[ToolCall] = []
        if self._parser:
            parsed = self._parser.parse_tokens(_split_by_token(text, spans), final=self.is_finished)
            text, reasoning = parsed.content, parsed.reasoning
            tool_calls = [ToolCall(*call) for call in parsed.tool_calls]
        finish_reason = self._get_finish_reason() if self.is_finished else None
        return CompletionOutput(
            self.index,
            text,
            token_ids,
            finish_reason,
            reasoning,
            tool_calls,
            logprobs,
            explanations,
        )

    def _get_finish_reason(self) -> FinishReason:
        if not self._matched_stop:
            return "length"
        if self._parser and self._parser.num_tool_calls:
            return "tool_calls"
        has_stops = self._detokenizer.matched_stop_string or self.request.stop_token_ids
        if self._is_json and has_stops and self._detokenizer.has_dropped_text:
            # A stop string or stop token truncated the JSON. With the finish reason "stop", clients
            # would parse it as complete.
            return "length"
        return "stop"

    def _take_logprobs(self, span: TokenSpan) -> TokenLogprobs:
        logprobs = self._logprobs.popleft()
        vocabulary = self._vocabulary
        top_logprobs = [
            Logprob(token_id, vocabulary.get_token_text(token_id), vocabulary[token_id], logprob)
            for token_id, logprob in (logprobs.top if logprobs else ())
        ]
        return TokenLogprobs(
            token_id=span.token_id,
            token=vocabulary.get_token_text(span.token_id),
            token_bytes=span.token_bytes,
            logprob=logprobs.chosen if logprobs else None,
            text_offset=span.offset,
            top_logprobs=top_logprobs,
        )

    def _take_explanation(self, span: TokenSpan) -> TokenExplanation:
        explanation = self._explanations.popleft()
        candidates = [
            Candidate(
                token_id=candidate.token,
                token=self._vocabulary.get_token_text(candidate.token),
                expert=candidate.expert,
                amateur=candidate.amateur,
                score=candidate.score,
                probability=candidate.probability,
            )
            for candidate in explanation.candidates
        ]
        token = self._vocabulary.get_token_text(span.token_id)
        return TokenExplanation(span.token_id, token, explanation.plausible, candidates)


def _split_by_token(text: str, spans: list[TokenSpan]) -> list[str]:
    boundaries = [span.offset - spans[0].offset for span in spans[1:]]
    return [text[start:end] for start, end in pairwise([0, *boundaries, len(text)])]
