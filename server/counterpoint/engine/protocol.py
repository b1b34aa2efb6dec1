"""The engine's inputs and outputs. All of them can be pickled, and none needs torch."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from counterpoint.sampling.config import SamplerConfig

EXPERT = "expert"
AMATEUR = "amateur"

# "grammar" means that the request's grammar exceeded a matcher limit, which is a client error.
FinishReason = Literal["stop", "length", "error", "grammar"]


@dataclass(frozen=True, slots=True)
class ScoreTerm:
    """Adds `weight * log_softmax(logits / temperature)` of one model to every score.

    The model's input is `prompt`, followed by the output. The amateur's weight is negative.
    """

    model: str
    prompt: tuple[int, ...]
    weight: float
    temperature: float = 1.0


@dataclass(frozen=True, slots=True)
class BeamSearchParams:
    """Requests that are added together and have the same `search_id` share one search.

    Each gets a single output at the end: the hypothesis whose rank is its `choice_index`, or the
    last one if the search found fewer.
    """

    search_id: int
    width: int
    length_penalty: float = 1.0


class GrammarSpec(NamedTuple):
    """A grammar's source. The engine core compiles it."""

    text: str
    field: str  # the field of the API request that a compilation error names


@dataclass(frozen=True, slots=True)
class EngineCoreRequest:
    """One sequence to generate. The sender has validated it against `EngineLimits`."""

    id: int
    prompt: tuple[int, ...]
    max_tokens: int  # with 0, only the prompt is processed
    sampling: SamplerConfig = field(default_factory=SamplerConfig)
    terms: tuple[ScoreTerm, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    ignore_eos: bool = False
    min_tokens: int = 0  # EOS and `stop_token_ids` are suppressed before this output position
    logprobs: int | None = None  # the number of top logprobs to report for each token
    score_prompt: bool = False  # report the prompt's logprobs too
    cache_salt: str = ""  # only requests with equal salts share cached prefixes
    explain: int = 0  # the number of candidates to report for each token
    beams: BeamSearchParams | None = None  # incompatible with a nonzero temperature
    api_request_id: int | None = None  # shared by the prompts and choices of one API request
    grammar_spec: GrammarSpec | None = None  # incompatible with min_tokens, ignore_eos and beams

    @property
    def needs_host_scores(self) -> bool:
        """Whether the host must read this request's scores or prompt logits within each step."""
        return bool(self.beams or self.explain or self.score_prompt)

    def get_stop_token_ids(self, eos_token_ids: frozenset[int]) -> frozenset[int]:
        """Return the ids that end the output."""
        return self.stop_token_ids if self.ignore_eos else self.stop_token_ids | eos_token_ids


@dataclass(frozen=True, slots=True)
class Logprobs:
    """The expert's log-probabilities at one position, before any bias or penalty."""

    chosen: float
    top: tuple[tuple[int, float], ...]  # (token id, log-probability), highest first


@dataclass(frozen=True, slots=True)
class Candidate:
    token: int
    expert: float  # log-probability, after biases and penalties
    amateur: float | None  # log-probability; None unless the first term is the amateur's
    score: float
    probability: float  # of being sampled


@dataclass(frozen=True, slots=True)
class TokenExplanation:
    plausible: int  # the number of tokens that pass the plausibility threshold `alpha`
    candidates: tuple[Candidate, ...]  # by descending score; includes the sampled token


class EngineCoreOutput(NamedTuple):
    """What one step added to one request. Its last output has a `finish_reason`."""

    request_id: int
    token_ids: tuple[int, ...] = ()  # with "stop", the last is the EOS or stop token
    logprobs: tuple[Logprobs, ...] = ()  # one for each token, if requested
    prompt_logprobs: tuple[Logprobs, ...] = ()  # in the first output; excludes the first token
    num_cached_tokens: int = 0  # prompt tokens that were in the expert's prefix cache
    finish_reason: FinishReason | None = None
    explanations: tuple[TokenExplanation, ...] = ()  # one for each token, if requested


@dataclass(slots=True)
class SamplingStats:
    """The model runner's counters for one step.

    The first three fields count only the output tokens of requests that have a `ScoreTerm`.
    """

    plausible_set_sizes: Counter[int] = field(default_factory=Counter)  # token count by set size
    num_overrides: int = 0  # the best score was not that of the expert's top-1 token
    num_amateur_skips: int = 0  # sampled without a forward pass of any term's model
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0
    # By model. On a GPU, this is the time to launch the forward passes.
    forward_seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))


@dataclass(slots=True)
class IterationStats(SamplingStats):
    """All counters for one step."""

    admitted_request_ids: list[int] = field(default_factory=list)  # first admissions only
    num_preemptions: int = 0
    num_cache_queries: int = 0  # prompt tokens of the admitted requests
    num_cache_hits: int = 0  # those of them that were in the expert's prefix cache


class StepOutputs(NamedTuple):
    """The result of one `Engine.step`."""

    outputs: list[EngineCoreOutput]
    stats: IterationStats

    def __reduce__(self) -> tuple[Any, ...]:
        # Plain tuples pickle several times faster than named tuples.
        return _unpickle_step_outputs, (list(map(tuple, self.outputs)), self.stats)


def _unpickle_step_outputs(outputs: list[tuple[Any, ...]], stats: IterationStats) -> StepOutputs:
    return StepOutputs(list(map(EngineCoreOutput._make, outputs)), stats)


@dataclass(frozen=True, slots=True)
class EngineLimits:
    """The static limits of a loaded engine."""

    models: frozenset[str]  # the names that a `ScoreTerm` may use
    vocab_size: int  # every token id must be below this
    max_model_len: int  # prompt plus output; one such sequence always fits the KV caches
    eos_token_ids: frozenset[int]
    num_blocks: int  # in each model's KV cache
    block_size: int
    # The models whose GPU kernels or CUDA graphs failed the startup self-test.
    degraded_models: frozenset[str] = frozenset()

    def get_max_new_tokens(self, request: EngineCoreRequest) -> int:
        """Return the largest `max_tokens` that fits the context and otherwise empty KV caches."""
        prompt_lengths = defaultdict(list, {EXPERT: [len(request.prompt)]})
        for term in request.terms:
            prompt_lengths[term.model].append(len(term.prompt))
        block_size, num_beams = self.block_size, request.beams.width if request.beams else 1
        limit = self.max_model_len - max(map(max, prompt_lengths.values()))
        for lengths in prompt_lengths.values():
            # The beams share the full blocks of each prompt.
            num_shared_blocks = sum((length - 1) // block_size for length in lengths)
            blocks_per_seq = (self.num_blocks - num_shared_blocks) // (num_beams * len(lengths))
            num_unshared_tokens = max((length - 1) % block_size + 1 for length in lengths)
            limit = min(limit, blocks_per_seq * block_size - num_unshared_tokens)
        return limit


@dataclass(frozen=True, slots=True)
class SchedulerStats:
    """The engine's current load."""

    num_running: int
    num_waiting: int
    kv_usage: dict[str, float]  # by model: the fraction of blocks that unfinished requests hold
