"""The `contrastive` request field."""

from typing import Literal, Self

from pydantic import ConfigDict, Field, model_validator

from counterpoint.params.base import (
    MAX_LOGPROBS,
    MAX_WEIGHT,
    Schema,
    TokenIds,
    UnitInterval,
    Weight,
)
from counterpoint.params.chat import Messages

MAX_TERMS = 4


class TermParams(Schema):
    """Adds `weight * log p` of one model to every score. The model's input includes the output."""

    model_config = ConfigDict(extra="forbid")

    model: str
    """`expert`, `amateur`, or a name given to `--aux`."""

    weight: float = Field(ge=-MAX_WEIGHT, le=MAX_WEIGHT)
    """Above 0 steers towards the model's distribution, and below 0 away from it."""

    prompt: str | TokenIds | None = None
    """Raw text or token ids that replace the request's prompt for this term."""

    messages: Messages | None = None
    """A conversation that replaces the request's prompt. The chat template renders it."""

    @model_validator(mode="after")
    def _check_single_prompt(self) -> Self:
        if self.prompt is not None and self.messages is not None:
            raise ValueError("should have a prompt or messages, not both")
        return self


class ContrastiveParams(Schema):
    """Plausible tokens score `base_weight * log p_expert - amateur_weight * log p_amateur`."""

    model_config = ConfigDict(extra="forbid")  # a typo would silently change the text

    alpha: UnitInterval | None = None
    """A token is plausible if the expert gives it at least this fraction of the top-1 token's
    probability. 0 keeps every token. The default is the server's `--alpha`, normally 0.1."""

    base_weight: float = Field(default=1.0, gt=0, le=MAX_WEIGHT)
    """The weight of the expert's log-probability."""

    amateur_weight: Weight | None = None
    """The weight of the amateur's log-probability, which is subtracted. The default is the
    server's `--amateur-weight`, or else 1 for completions and 0.1 for chat."""

    amateur_temperature: float = Field(default=1.0, gt=0)
    """Divides the amateur's logits. Below 1, its most likely tokens are penalised more."""

    amateur_context: Literal["full", "last_token"] = "full"
    """The part of the prompt in the amateur's input, which always includes the output."""

    terms: list[TermParams] = Field(default=[], max_length=MAX_TERMS)
    """More log-probabilities to add to the score, each from a model with its own prompt."""

    explain: int = Field(default=0, ge=0, le=MAX_LOGPROBS)
    """Return this many candidates for each generated token, with their scores."""
