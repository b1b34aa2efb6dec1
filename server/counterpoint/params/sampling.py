"""The request fields that control generation, each with its description and range."""

import re
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, Strict, field_validator, model_validator

from counterpoint.errors import RequestError
from counterpoint.params.base import MAX_LOGPROBS, Schema, TokenIds, UnitInterval, convert_array
from counterpoint.params.contrastive import ContrastiveParams
from counterpoint.params.response_format import ResponseFormat

MAX_BEAMS = 16

PRESETS: dict[str, dict[str, float]] = {
    "deterministic": {"temperature": 0.1, "top_p": 0.99},
    "code": {"temperature": 0.2, "top_p": 0.9, "top_k": 40},
    "factual": {"temperature": 0.3, "top_p": 0.85, "top_k": 20},
    "balanced": {"temperature": 0.7, "top_p": 0.9},
    "chat": {"temperature": 0.7, "top_p": 0.95},
    "writing": {"temperature": 1.0, "top_p": 0.95},
    "creative": {"temperature": 1.2, "top_p": 0.95},
}

Preset = Literal["deterministic", "code", "factual", "balanced", "chat", "writing", "creative"]
Temperature = Annotated[float, Field(ge=0, le=2)]
StopString = Annotated[str, Field(min_length=1, max_length=256)]
SchedulePoint = Annotated[tuple[UnitInterval, Temperature], Strict(False)]  # JSON has no tuples


class GenerationParams(Schema):
    """The fields that apply to both completions and chat."""

    contrastive: ContrastiveParams | bool | None = None
    """`true` or omitted: contrast with the defaults. `false`: the expert alone."""

    max_tokens: int | None = Field(default=None, ge=0)
    """The most tokens to generate for each choice; 0 only processes the prompt. The default is
    16 for completions, and the rest of the context for chat."""

    max_completion_tokens: int | None = Field(default=None, ge=0)
    """Another name for `max_tokens`, which it overrides."""

    min_tokens: int = Field(default=0, ge=0)
    """Until this many tokens are generated, neither EOS nor any stop can end the text."""

    n: int = Field(default=1, ge=1, le=128)
    """How many choices to generate for each prompt."""

    temperature: Temperature = 1.0
    """Divides the scores before sampling. 0 is greedy, and is the default for beam search."""

    temperature_schedule: list[SchedulePoint] = Field(default=[], max_length=64)
    """`[fraction, temperature]` pairs in ascending order: each temperature applies from that
    fraction of `max_tokens` on. Needs `max_tokens`."""

    top_k: int = Field(default=0, ge=-1)
    """Sample from the k highest-scoring tokens only. 0 and -1 disable it."""

    top_p: UnitInterval = 1.0
    """Sample from the smallest set of top tokens whose cumulative probability reaches this."""

    min_p: UnitInterval = 0.0
    """Sample only from tokens with at least this fraction of the top-1 token's probability."""

    preset: Preset | None = None
    """Fills in `temperature`, `top_p` and `top_k` where the request leaves them out."""

    seed: int | None = None
    """Makes sampling reproducible, regardless of the other requests in the batch."""

    num_beams: int = Field(default=1, ge=1, le=MAX_BEAMS)
    """Above 1, the width of a beam search over the summed scores. The choices are the best `n`
    beams."""

    length_penalty: float = Field(default=1.0, ge=-10, le=10)
    """Finished beams are ranked by their score over their length to this power."""

    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    """Subtracted from the expert's logit of every token already generated."""

    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    """Subtracted from the expert's logit of a token, once for each time it was generated."""

    repetition_penalty: float = Field(default=1.0, ge=0.01, le=100)
    """Scales the expert's logits of tokens in the prompt or the output; above 1 discourages
    them. GPT-2's logits are near -90, so there 1.1 is already a ban."""

    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = Field(default={})
    """Added to the expert's logits, by token id, before the plausible tokens are selected."""

    stop: StopString | Annotated[list[StopString], Field(max_length=64)] = Field(default=[])
    """The text ends just before the first of these strings."""

    stop_token_ids: TokenIds = Field(default=[], max_length=256)
    """Tokens that end the text, as EOS does. They are not part of the text."""

    ignore_eos: bool = False
    """Continue past the end-of-sequence token."""

    response_format: ResponseFormat | None = None
    """Constrains the text to JSON. Invalid tokens are masked before the contrast."""

    regex: str | None = None
    """Constrains the whole text to a regular expression, in Rust's syntax."""

    cache_salt: str = Field(default="", max_length=1024)
    """Only requests with equal salts share cached prompt prefixes."""

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, data: dict[str, Any]) -> dict[str, Any]:
        preset = PRESETS.get(str(data.get("preset")), {})
        preset_values = {name: value for name, value in preset.items() if data.get(name) is None}
        return data | preset_values

    @field_validator("temperature_schedule")
    @classmethod
    def _check_schedule_order(cls, points: list[tuple[float, float]]) -> list[tuple[float, float]]:
        if any(earlier[0] >= later[0] for earlier, later in pairwise(points)):
            raise ValueError("should list its fractions in ascending order")
        return points

    @field_validator("logit_bias")
    @classmethod
    def _check_logit_bias_keys(cls, bias: dict[str, float]) -> dict[str, float]:
        if not all(re.fullmatch("[0-9]{1,18}", key) for key in bias):
            raise ValueError('should have token ids as its keys, as in {"50256": -100}')
        return bias

    @model_validator(mode="after")
    def _check_beams(self) -> Self:
        if self.num_beams == 1:
            if self.length_penalty != 1:
                raise RequestError("length_penalty needs num_beams above 1.", "length_penalty")
            return self
        conflicts = {
            "preset": self.initial_temperature and self.preset,
            "temperature": self.initial_temperature,
            "temperature_schedule": self.temperature_schedule,
            "contrastive.explain": isinstance(self.contrastive, ContrastiveParams)
            and self.contrastive.explain,
        }
        for name, is_set in conflicts.items():
            if is_set:
                raise RequestError(f"{name} does not apply to a beam search; leave it out.", name)
        if self.n > self.num_beams:
            raise RequestError(f"n should be at most num_beams, {self.num_beams}.", "n")
        return self

    @property
    def initial_temperature(self) -> float:
        """The temperature before `temperature_schedule` applies."""
        if self.num_beams > 1 and "temperature" not in self.model_fields_set:
            return 0.0
        return self.temperature

    @property
    def requires_json(self) -> bool:
        return self.response_format is not None and self.response_format.type != "text"

    @property
    def requested_max_tokens(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


class CompletionParams(GenerationParams):
    """Adds the fields that OpenAI's chat endpoint lacks, or defines differently."""

    echo: bool = False
    """Put the prompt before the output. With `logprobs`, its tokens are scored too."""

    logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)
    """Return the expert's log-probability of each token, and of this many most likely tokens."""


class SamplingParams(CompletionParams):
    """The request fields, for the Python API. A field that is not given counts as omitted."""

    model_config = ConfigDict(extra="forbid")  # a typo would silently change the text

    @model_validator(mode="before")
    @classmethod
    def _convert_python_values(cls, data: dict[str, Any]) -> dict[str, Any]:
        """Accept what JSON cannot express: tuples, NumPy values and integer `logit_bias` keys."""
        data = {name: convert_array(value) for name, value in data.items()}
        logit_bias = data.get("logit_bias")
        if isinstance(logit_bias, dict):
            data["logit_bias"] = {str(token_id): bias for token_id, bias in logit_bias.items()}
        return data
