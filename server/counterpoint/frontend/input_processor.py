"""Converts prompts and conversations to choices that are ready for `AsyncLLM.submit`."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

from counterpoint.errors import RequestError
from counterpoint.frontend.choice_state import ChoiceState, EchoedPrompt
from counterpoint.frontend.constraints import build_chat_constraint, build_completion_constraint
from counterpoint.frontend.request_builder import EndpointDefaults, EngineRequestBuilder
from counterpoint.frontend.served_model import ServedModel
from counterpoint.params.chat import ChatParams
from counterpoint.params.sampling import CompletionParams, GenerationParams
from counterpoint.text.detokenizer import Detokenizer, compute_token_offsets
from counterpoint.text.grammar import THINK_START, OutputConstraint
from counterpoint.text.output_parser import ChatOutputParser, build_default_response_template

_COMPLETION_DEFAULTS = EndpointDefaults(prompt_param="prompt", amateur_weight=1.0, max_tokens=16)
# A larger amateur weight lowers accuracy; docs/quality.md has the figures.
_CHAT_DEFAULTS = EndpointDefaults(prompt_param="messages", amateur_weight=0.1, max_tokens=None)


class InputProcessor:
    """Validates and tokenizes requests, and creates their `ChoiceState`s.

    It is thread-safe, and raises `RequestError` for a request that the engine cannot serve.

    Only requests with equal `tenant_salt` share cached prefixes. A request's `cache_salt` is
    appended to its `tenant_salt`, so all tenant salts must have the same length. Otherwise two
    tenants could produce the same concatenation.
    """

    def __init__(self, model: ServedModel, max_choices: int) -> None:
        self.model = model
        self._max_choices = max_choices
        self._create_builder = partial(EngineRequestBuilder, model, itertools.count())

    def process_prompts(
        self,
        prompts: Sequence[str | Sequence[int]],
        params: CompletionParams,
        *,
        model_name: str | None = None,
        tenant_salt: str = "",
    ) -> list[ChoiceState]:
        """Return `params.n` consecutive choices for each prompt."""
        builder = self._create_builder(params, _COMPLETION_DEFAULTS, None, model_name, tenant_salt)
        self._check_choice_count(len(prompts), params.n)
        builder.set_constraint(build_completion_constraint(params))
        tokenizer = self.model.tokenizer
        score_prompt = params.echo and params.logprobs is not None
        choices: list[ChoiceState] = []
        for prompt in prompts:
            token_ids = self.model.encode_prompt(prompt, "prompt")
            requests = builder.build_requests(token_ids, params.logprobs, score_prompt=score_prompt)
            echo = None
            if params.echo:
                text = prompt if isinstance(prompt, str) else tokenizer.decode(token_ids)
                echo = EchoedPrompt(text, compute_token_offsets(tokenizer, token_ids, text))
            for request in requests:
                choice = ChoiceState(
                    len(choices),
                    request,
                    tokenizer.vocabulary,
                    Detokenizer(tokenizer.vocabulary, params.stop_strings, params.min_tokens),
                    echo=echo,
                    is_json=params.requires_json,
                )
                choices.append(choice)
        return choices

    def process_chat(
        self,
        chat_params: ChatParams,
        params: GenerationParams,
        num_logprobs: int | None,
        *,
        model_name: str | None = None,
        tenant_salt: str = "",
    ) -> list[ChoiceState]:
        """Return `params.n` choices for the assistant's next message."""
        builder = self._create_builder(params, _CHAT_DEFAULTS, chat_params, model_name, tenant_salt)
        self._check_choice_count(1, params.n)
        rendered = self.model.render_messages(chat_params.messages, chat_params)
        token_ids = self.model.encode_rendered_messages(rendered, "messages")
        constraint = build_chat_constraint(
            chat_params,
            params,
            self.model.require_chat_template().get_reasoning_mode(rendered),
            has_response_template=bool(self.model.tokenizer.response_template),
        )
        builder.set_constraint(constraint)
        requests = builder.build_requests(token_ids, num_logprobs)
        create_parser, delimiter_ids = self._prepare_output_parser(
            chat_params, rendered, constraint, has_grammar=bool(requests[0].grammar_spec)
        )
        vocabulary = self.model.tokenizer.vocabulary
        return [
            ChoiceState(
                index,
                request,
                vocabulary,
                Detokenizer(vocabulary, params.stop_strings, params.min_tokens, delimiter_ids),
                parser=create_parser() if create_parser else None,
                is_json=params.requires_json,
            )
            for index, request in enumerate(requests)
        ]

    def _check_choice_count(self, num_prompts: int, n: int) -> None:
        """Reject more sequences than an idle engine can queue, since a retry would not help."""
        if num_prompts * n > self._max_choices:
            raise RequestError(
                f"The request asks for {num_prompts * n} choices (prompts times n), and the "
                f"server's limit is {self._max_choices}; split it up.",
                "n" if n > 1 else "prompt",
            )

    def _prepare_output_parser(
        self,
        chat_params: ChatParams,
        rendered: str,
        constraint: OutputConstraint,
        *,
        has_grammar: bool,
    ) -> tuple[Callable[[], ChatOutputParser] | None, frozenset[int]]:
        """Return a parser factory if one is needed, and the special tokens that it must receive."""
        tokenizer = self.model.tokenizer
        tools = chat_params.visible_tools
        response_template = tokenizer.response_template
        prefix = rendered
        # A grammar makes every model use the tags of the default response template.
        if has_grammar or not response_template:
            has_reasoning = constraint.reasoning_mode != "disabled"
            if not (has_reasoning or tools):
                return None, frozenset()
            response_template = build_default_response_template(
                parse_reasoning=has_reasoning,
                parse_tool_calls=bool(tools),
                has_tool_grammar=bool(constraint.tool_schemas),
            )
            prefix = THINK_START if constraint.reasoning_mode == "started" else ""
        create_parser = partial(
            ChatOutputParser,
            response_template,
            prefix,
            tools,
            single_tool_call=constraint.single_tool_call,
            preserve_whitespace=constraint.answer_rule is not None,
        )
        return create_parser, tokenizer.find_response_tag_token_ids(response_template)
