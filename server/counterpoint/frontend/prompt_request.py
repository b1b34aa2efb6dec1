"""Converts one prompt of the Python API to choices, and those choices to a `RequestOutput`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypedDict

from pydantic import ConfigDict

from counterpoint.errors import RequestError
from counterpoint.outputs import RequestOutput
from counterpoint.params.base import Schema, TokenIds, convert_array
from counterpoint.params.chat import ChatParams
from counterpoint.params.sampling import SamplingParams
from counterpoint.params.validation import check_json_values, validate_fields

if TYPE_CHECKING:  # they import transformers
    from counterpoint.frontend.choice_state import ChoiceState
    from counterpoint.frontend.input_processor import InputProcessor

type Prompt = str | Sequence[int] | Mapping[str, str | Sequence[int]]
type Conversation = Sequence[Mapping[str, Any]]


class ChatOptions(TypedDict, total=False):
    """The keyword arguments of `chat`. Each equals the HTTP request field of the same name."""

    tools: list[dict[str, Any]] | None
    tool_choice: str | dict[str, Any] | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: dict[str, Any] | None


class _PromptArguments(Schema):
    prompt: str | TokenIds


class _ChatArguments(ChatParams):
    model_config = ConfigDict(extra="forbid")


class PromptRequest:
    """The `n` choices for one validated prompt."""

    def __init__(self, prompt_text: str, choices: Sequence[ChoiceState]) -> None:
        self.choices = choices
        self._prompt_text = prompt_text
        self._prompt_token_ids = list(choices[0].request.prompt)

    @classmethod
    def from_prompt(
        cls, processor: InputProcessor, prompt: Prompt, params: SamplingParams | None
    ) -> Self:
        arguments = {"prompt": convert_array(_unwrap_prompt(prompt))}
        content = _validate_arguments(_PromptArguments, arguments).prompt
        choices = processor.process_prompts([content], _revalidate_params(params))
        text = content if isinstance(content, str) else processor.model.tokenizer.decode(content)
        return cls(text, choices)

    @classmethod
    def from_messages(
        cls,
        processor: InputProcessor,
        messages: Conversation,
        params: SamplingParams | None,
        options: ChatOptions,
    ) -> Self:
        chat_params = _validate_arguments(_ChatArguments, {"messages": messages, **options})
        params = _revalidate_params(params)
        if params.echo:
            raise RequestError("echo does not apply to chat; leave it out.", "echo")
        choices = processor.process_chat(chat_params, params, params.logprobs)
        return cls(processor.model.tokenizer.decode(choices[0].request.prompt), choices)

    def take_output(self, choices: Iterable[ChoiceState]) -> RequestOutput:
        """Return what `choices` have generated since the previous call."""
        return RequestOutput(
            prompt=self._prompt_text,
            prompt_token_ids=self._prompt_token_ids,
            outputs=[choice.take_output() for choice in choices],
            finished=all(choice.is_finished for choice in self.choices),
            num_cached_tokens=self.choices[0].num_cached_tokens,
        )


def _unwrap_prompt(prompt: Prompt) -> str | Sequence[int]:
    """Return the text or token ids of `prompt`, which may be one of vLLM's two mappings."""
    if not isinstance(prompt, Mapping):
        return prompt
    if len(prompt) == 1:
        [(key, value)] = prompt.items()
        if key == ("prompt" if isinstance(value, str) else "prompt_token_ids"):
            return value
    raise RequestError(
        'prompt should be {"prompt": text} or {"prompt_token_ids": token_ids} if it is a mapping; '
        f"its keys are {list(prompt)}.",
        "prompt",
    )


def _revalidate_params(params: SamplingParams | None) -> SamplingParams:
    """Validate again, since pydantic skips field assignments and `model_copy(update=...)`."""
    if params is None:
        return SamplingParams()
    if not isinstance(params, SamplingParams):
        raise TypeError(f"sampling_params should be a SamplingParams, not {type(params).__name__}.")
    fields = params.model_dump(exclude_unset=True, by_alias=True, warnings=False)
    return _validate_arguments(SamplingParams, fields)


def _validate_arguments[T: Schema](schema: type[T], arguments: dict[str, Any]) -> T:
    check_json_values(arguments)
    return validate_fields(schema, arguments)
