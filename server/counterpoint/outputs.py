"""The results of generation, for the Python API and for the HTTP serializers."""

import reprlib
from dataclasses import dataclass, fields
from typing import Literal

FinishReason = Literal["stop", "length", "tool_calls"]

_abbreviate = reprlib.Repr(maxstring=80, maxlist=8).repr


@dataclass(slots=True)
class Logprob:
    """One of the expert's most likely tokens at a position."""

    token_id: int
    token: str
    token_bytes: bytes
    logprob: float


@dataclass(slots=True)
class TokenLogprobs:
    """The expert's log-probabilities at one position, before any contrast, bias or penalty."""

    token_id: int
    token: str
    token_bytes: bytes  # the bytes that the token adds to the text
    logprob: float | None  # None for the first token of an echoed prompt
    text_offset: int  # in characters
    top_logprobs: list[Logprob]  # in descending order


@dataclass(slots=True)
class Candidate:
    """A plausible token and its scores."""

    token_id: int
    token: str
    expert: float  # log-probability, after biases and penalties
    amateur: float | None  # log-probability; None if the amateur is not used
    score: float
    probability: float  # of being sampled


@dataclass(slots=True)
class TokenExplanation:
    """The candidates for one generated token."""

    token_id: int
    token: str
    plausible: int  # the size of the plausible set
    candidates: list[Candidate]  # in descending order of score; includes the sampled token


@dataclass(slots=True)
class ToolCall:
    index: int  # within its message
    id: str
    name: str
    arguments: str  # JSON text


@dataclass(slots=True)
class CompletionOutput:
    """One choice. In a stream, it holds only what was added since the choice's previous output."""

    index: int
    text: str
    token_ids: list[int]  # includes an EOS token and the tokens of a stop string
    finish_reason: FinishReason | None
    reasoning: str
    tool_calls: list[ToolCall]
    logprobs: list[TokenLogprobs] | None  # None unless requested
    explain: list[TokenExplanation] | None  # None unless requested

    def __repr__(self) -> str:
        """Omits the fields that are empty, and abbreviates the per-token lists."""
        parts = [f"index={self.index}", f"text={self.text!r}"]
        for field in fields(self)[2:]:
            value = getattr(self, field.name)
            if value and field.name in ("logprobs", "explain"):
                parts.append(f"{field.name}=<{len(value)} tokens>")
            elif value:
                parts.append(f"{field.name}={_abbreviate(value)}")
        return f"CompletionOutput({', '.join(parts)})"


@dataclass(slots=True)
class RequestOutput:
    """The choices for one prompt. In a stream, `outputs` holds only the choices that advanced."""

    prompt: str  # for chat, the output of the chat template
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    finished: bool  # whether all choices have finished
    num_cached_tokens: int  # prompt tokens found in the prefix cache

    def __repr__(self) -> str:
        prompt = _abbreviate(self.prompt)
        return f"RequestOutput(prompt={prompt}, outputs={self.outputs}, finished={self.finished})"
