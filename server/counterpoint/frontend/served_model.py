"""The served model's API names, request defaults and prompt encoding."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from counterpoint.engine.protocol import EngineLimits
from counterpoint.errors import RequestError
from counterpoint.frontend.text_limit import check_text_size
from counterpoint.params.chat import ChatTemplateParams, Message
from counterpoint.text.chat_template import ChatTemplate
from counterpoint.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class ServedModel:
    """Resolves model names, and renders, tokenizes and validates prompts. It is thread-safe.

    A `param` argument is the request field that an error names.
    """

    name: str
    tokenizer: Tokenizer
    chat_template: ChatTemplate | None
    limits: EngineLimits
    default_alpha: float
    default_amateur_weight: float | None  # if None, completions and chat each have their own

    @property
    def expert_only_name(self) -> str:
        """The model id that disables the contrast."""
        return f"{self.name}:expert"

    def resolve_name(self, requested_name: str | None) -> str:
        """Return the model id for a request's `model` field."""
        if requested_name not in (None, self.name, self.expert_only_name):
            raise RequestError(
                f"The model {requested_name!r} is not served here; use {self.name!r} or "
                f"{self.expert_only_name!r}, or leave model out.",
                "model",
                "model_not_found",
            )
        return requested_name or self.name

    def require_chat_template(self) -> ChatTemplate:
        if self.chat_template is None:
            raise RequestError(
                f"{self.name} has no chat template, so it cannot take messages. Send a prompt to "
                "/v1/completions or to generate(), or load the model with --chat-template.",
                "messages",
            )
        return self.chat_template

    def render_messages(self, messages: Sequence[Message], params: ChatTemplateParams) -> str:
        template = self.require_chat_template()
        conversation = [message.to_template_input() for message in messages]
        return template.render(conversation, params.chat_template_kwargs, params.visible_tools)

    def encode_prompt(self, prompt: str | Sequence[int], param: str) -> tuple[int, ...]:
        """Return the token ids of a raw prompt."""
        if not isinstance(prompt, str):
            return self._validate_prompt_ids(prompt, param)
        self._check_text_length(prompt, param)
        if token_ids := self.tokenizer.encode(prompt):
            return self._validate_prompt_ids(token_ids, param)
        if self.tokenizer.bos_id is None:
            raise RequestError(
                f"{param} is empty, and this model has no BOS token to start from; send some text.",
                param,
            )
        return (self.tokenizer.bos_id,)

    def encode_rendered_messages(self, rendered: str, param: str) -> tuple[int, ...]:
        """Return the token ids of an output of `render_messages`."""
        self._check_text_length(rendered, param)
        return self._validate_prompt_ids(self.require_chat_template().encode(rendered), param)

    def check_token_ids(self, token_ids: Iterable[int], param: str) -> None:
        """Reject ids beyond the vocabulary. The schemas have rejected negative ones."""
        max_token_id = max(token_ids, default=0)
        if max_token_id >= self.limits.vocab_size:
            raise RequestError(
                f"{param} holds the token id {max_token_id}, but this model's ids run from 0 to "
                f"{self.limits.vocab_size - 1}.",
                param,
            )

    def _check_text_length(self, text: str, param: str) -> None:
        """Reject a text that cannot fit the context, without the cost of tokenizing it."""
        min_tokens = self.tokenizer.vocabulary.estimate_min_tokens(text)
        max_model_len = self.limits.max_model_len
        if min_tokens > max_model_len:
            raise create_context_length_error(
                f"{max_model_len} tokens", f"at least {min_tokens} tokens", param
            )
        check_text_size(len(text.encode()), max_model_len, param)

    def _validate_prompt_ids(self, token_ids: Sequence[int], param: str) -> tuple[int, ...]:
        if not token_ids:
            raise RequestError(f"{param} should hold at least one token.", param)
        self.check_token_ids(token_ids, param)
        return tuple(token_ids)


def create_context_length_error(available: str, required: str, param: str) -> RequestError:
    # LiteLLM recognizes this error by the message's prefix, and LangChain by the code within it.
    code = "context_length_exceeded"
    return RequestError(
        f"This model's maximum context length is {available}, but the request needs {required}. "
        f"Shorten the {param} or lower max_tokens ({code}).",
        param,
        code,
    )
