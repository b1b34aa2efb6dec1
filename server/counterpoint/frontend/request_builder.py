"""Checks a request's parameters against the loaded models, and builds its engine requests."""

import math
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, replace

from counterpoint.engine.protocol import (
    AMATEUR,
    BeamSearchParams,
    EngineCoreRequest,
    GrammarSpec,
    ScoreTerm,
)
from counterpoint.errors import RequestError
from counterpoint.frontend.served_model import ServedModel, create_context_length_error
from counterpoint.params.chat import ChatTemplateParams
from counterpoint.params.contrastive import ContrastiveParams, TermParams
from counterpoint.params.sampling import GenerationParams
from counterpoint.sampling.config import SamplerConfig
from counterpoint.text.grammar import OutputConstraint

# Below this, the amateur's logits could overflow float32.
_MIN_AMATEUR_TEMPERATURE = 1e-20
# The limit on top logprobs plus `explain` candidates in one response with several choices. The
# whole response is held in memory.
MAX_LOGPROB_ENTRIES = 1_000_000


@dataclass(frozen=True)
class EndpointDefaults:
    """The values that differ between completions and chat."""

    prompt_param: str
    amateur_weight: float
    max_tokens: int | None  # if None, generate up to the context length


class EngineRequestBuilder:
    """Builds the engine requests of one API request, and rejects any that exceed engine limits."""

    def __init__(
        self,
        model: ServedModel,
        id_counter: Iterator[int],
        params: GenerationParams,
        defaults: EndpointDefaults,
        template_params: ChatTemplateParams | None,
        model_name: str | None,
        tenant_salt: str,
    ) -> None:
        self._model = model
        self._id_counter = id_counter
        self._params = params
        self._defaults = defaults
        self._template_params = template_params
        self._cache_salt = tenant_salt + params.cache_salt
        self._grammar_spec: GrammarSpec | None = None
        self._num_choices = 0
        self._num_logprob_entries = 0
        self._api_request_id = next(id_counter)
        self._contrast = self._resolve_contrast(model.resolve_name(model_name))
        self._extra_terms = [
            self._build_extra_term(term, f"contrastive.terms[{index}]")
            for index, term in enumerate(self._contrast.terms)
        ]
        self._sampler_config = self._build_sampler_config()
        model.check_token_ids(params.stop_token_ids, "stop_token_ids")
        max_tokens = params.requested_max_tokens
        if max_tokens is not None and params.min_tokens > max_tokens:
            message = f"min_tokens should be at most max_tokens, {max_tokens}."
            raise RequestError(message, "min_tokens")

    def set_constraint(self, constraint: OutputConstraint) -> None:
        """Set the grammar for later `build_requests` calls, unless `constraint` allows any text."""
        if not (constraint.answer_rule or constraint.tool_schemas):
            return
        params = self._params
        answer_param = "response_format" if params.regex is None else "regex"
        param = answer_param if constraint.answer_rule else "tools"
        conflicts = {
            "min_tokens": params.min_tokens,
            "ignore_eos": params.ignore_eos,
            "num_beams": params.num_beams > 1,
        }
        for name, is_set in conflicts.items():
            if is_set:
                raise RequestError(f"{name} cannot go with enforced {param}; leave it out.", name)
        grammar = constraint.build_grammar(self._model.tokenizer.added_token_ids)
        self._grammar_spec = GrammarSpec(grammar, param)

    def build_requests(
        self, prompt: tuple[int, ...], num_logprobs: int | None, *, score_prompt: bool = False
    ) -> list[EngineCoreRequest]:
        """Return the `n` sequences for one prompt."""
        params = self._params
        beams = None
        if params.num_beams > 1 and params.requested_max_tokens != 0:
            search_id = next(self._id_counter)
            beams = BeamSearchParams(search_id, params.num_beams, params.length_penalty)
        # `id` and `max_tokens` are placeholders, which are replaced below.
        base_request = EngineCoreRequest(
            id=0,
            prompt=prompt,
            max_tokens=0,
            terms=self._build_terms(prompt),
            stop_token_ids=frozenset(params.stop_token_ids),
            ignore_eos=params.ignore_eos,
            min_tokens=params.min_tokens,
            logprobs=num_logprobs,
            score_prompt=score_prompt,
            cache_salt=self._cache_salt,
            explain=self._contrast.explain,
            grammar_spec=self._grammar_spec,
            beams=beams,
            api_request_id=self._api_request_id,
        )
        max_tokens = self._resolve_max_tokens(base_request)
        max_tokens = self._limit_logprob_entries(base_request, max_tokens)
        seed = secrets.randbits(63) if params.seed is None else params.seed
        return [
            replace(
                base_request,
                id=next(self._id_counter),
                max_tokens=max_tokens,
                sampling=replace(self._sampler_config, seed=seed, choice_index=choice_index),
            )
            for choice_index in range(params.n)
        ]

    def _resolve_contrast(self, model_name: str) -> ContrastiveParams:
        """Return the request's contrast, with the model's defaults for the omitted fields."""
        model = self._model
        requested = self._params.contrastive
        has_amateur = AMATEUR in model.limits.models
        is_expert_only = model_name == model.expert_only_name
        if requested and is_expert_only:
            raise RequestError(
                f"contrastive cannot be on for {model_name!r}; use the model {model.name!r}.",
                "contrastive",
            )
        if requested is False or is_expert_only or (requested is None and not has_amateur):
            return ContrastiveParams(alpha=0.0, amateur_weight=0.0)

        contrast = requested if isinstance(requested, ContrastiveParams) else ContrastiveParams()
        if not has_amateur and (requested is True or contrast.amateur_weight):
            raise RequestError(
                "contrastive needs an amateur, and none is loaded. Leave it out, or load one "
                "with --amateur.",
                "contrastive",
            )
        default_weight = model.default_amateur_weight if has_amateur else 0.0
        if default_weight is None:
            default_weight = self._defaults.amateur_weight
        defaults = ContrastiveParams(alpha=model.default_alpha, amateur_weight=default_weight)
        explicit_fields = {name: getattr(contrast, name) for name in contrast.model_fields_set}
        return defaults.model_copy(update=explicit_fields)

    def _build_sampler_config(self) -> SamplerConfig:
        params = self._params
        logit_bias = {int(token_id): bias for token_id, bias in params.logit_bias.items()}
        self._model.check_token_ids(logit_bias, "logit_bias")
        return SamplerConfig(
            alpha=self._contrast.alpha or 0.0,
            base_weight=self._contrast.base_weight,
            temperature=params.initial_temperature,
            temperature_schedule=self._build_temperature_schedule(),
            top_k=min(max(params.top_k, 0), self._model.limits.vocab_size),
            top_p=params.top_p,
            min_p=params.min_p,
            repetition_penalty=params.repetition_penalty,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            logit_bias=tuple(logit_bias.items()),
        )

    def _build_temperature_schedule(self) -> tuple[tuple[int, float], ...]:
        """Convert the schedule's fractions of `max_tokens` to output positions."""
        points = self._params.temperature_schedule
        max_tokens = self._params.requested_max_tokens
        if not points:
            return ()
        if max_tokens is None:
            raise RequestError(
                "temperature_schedule needs max_tokens, since its points are fractions of that.",
                "temperature_schedule",
            )
        max_tokens = min(max_tokens, self._model.limits.max_model_len)
        # Rounded first: in floating point, 0.07 * 100 is a little over 7.
        return tuple(
            (math.ceil(round(fraction * max_tokens, 9)), temperature)
            for fraction, temperature in points
        )

    def _build_extra_term(self, term: TermParams, param: str) -> ScoreTerm:
        """Convert `term` to a `ScoreTerm`.

        If `term` has neither `prompt` nor `messages`, the result's prompt is empty, and
        `_build_terms` replaces it with the request's prompt.
        """
        model = self._model
        if term.model not in model.limits.models:
            raise RequestError(
                f"{param}.model should be one of {', '.join(sorted(model.limits.models))}; --aux "
                "adds more.",
                f"{param}.model",
            )
        prompt: tuple[int, ...] = ()
        if term.prompt is not None:
            prompt = model.encode_prompt(term.prompt, f"{param}.prompt")
        elif term.messages is not None:
            template_params = self._template_params or ChatTemplateParams()
            rendered = model.render_messages(term.messages, template_params)
            prompt = model.encode_rendered_messages(rendered, f"{param}.messages")
        return ScoreTerm(term.model, prompt, term.weight)

    def _build_terms(self, prompt: tuple[int, ...]) -> tuple[ScoreTerm, ...]:
        contrast = self._contrast
        amateur_term = ScoreTerm(
            model=AMATEUR,
            prompt=prompt[-1:] if contrast.amateur_context == "last_token" else prompt,
            weight=-(contrast.amateur_weight or 0),
            temperature=max(contrast.amateur_temperature, _MIN_AMATEUR_TEMPERATURE),
        )
        extra_terms = (replace(term, prompt=term.prompt or prompt) for term in self._extra_terms)
        return tuple(term for term in (amateur_term, *extra_terms) if term.weight)

    def _resolve_max_tokens(self, request: EngineCoreRequest) -> int:
        """Return `max_tokens` for `request`.

        An explicit value must fit the context and the KV cache. A default is reduced until it fits.
        """
        limits = self._model.limits
        max_new_tokens = limits.get_max_new_tokens(request)
        requested_tokens = self._params.requested_max_tokens
        required_tokens = requested_tokens
        if required_tokens is None:
            required_tokens = max(1, self._params.min_tokens)
        if required_tokens <= max_new_tokens:
            if requested_tokens is not None:
                return requested_tokens
            default_tokens = min(max_new_tokens, self._defaults.max_tokens or max_new_tokens)
            return max(required_tokens, default_tokens)

        prompt_length = max([len(request.prompt), *(len(term.prompt) for term in request.terms)])
        available = f"{max(0, prompt_length + max_new_tokens)} tokens"
        if prompt_length + max_new_tokens < limits.max_model_len:
            available += " when this request's beams and terms share the KV cache"
        required = (
            f"{prompt_length + required_tokens} tokens ({prompt_length} in the prompt and "
            f"{required_tokens} for the completion)"
        )
        is_term_longest = prompt_length > len(request.prompt)
        param = "contrastive.terms" if is_term_longest else self._defaults.prompt_param
        raise create_context_length_error(available, required, param)

    def _limit_logprob_entries(self, request: EngineCoreRequest, max_tokens: int) -> int:
        """Enforce `MAX_LOGPROB_ENTRIES`. Returns `max_tokens`, reduced only if it is a default."""
        params = self._params
        num_top_logprobs = 0 if request.logprobs is None else max(1, request.logprobs)
        entries_per_position = params.n * (num_top_logprobs + request.explain)
        self._num_choices += params.n
        is_unbounded = not (params.requested_max_tokens or self._defaults.max_tokens)
        if self._num_choices > 1 and entries_per_position and is_unbounded:
            max_positions = MAX_LOGPROB_ENTRIES // entries_per_position
            max_tokens = min(max_tokens, max(1, params.min_tokens, max_positions))
        self._num_logprob_entries += entries_per_position * max_tokens
        if request.score_prompt:
            self._num_logprob_entries += params.n * num_top_logprobs * len(request.prompt)
        if self._num_choices > 1 and self._num_logprob_entries > MAX_LOGPROB_ENTRIES:
            param = "logprobs" if num_top_logprobs else "contrastive.explain"
            raise RequestError(
                f"{param} would put over {MAX_LOGPROB_ENTRIES} entries in one response; split the "
                "request up, or lower max_tokens.",
                param,
            )
        return max_tokens
