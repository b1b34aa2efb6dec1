"""Engines on tiny models, request factories, and a loop that runs requests to completion."""

import functools
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import groupby
from unittest import mock

from counterpoint.engine.build import load_engine
from counterpoint.engine.config import EngineConfig, ModelSource
from counterpoint.engine.protocol import AMATEUR, EXPERT, EngineCoreRequest, ScoreTerm
from counterpoint.models.causal_lm import CausalLM
from counterpoint.sampling.config import SamplerConfig
from counterpoint.spec_decode.latency import PROFILED_TOKEN_COUNTS, LatencyModel
from tests.tiny import VOCAB_SIZE, create_tiny_model

# Simulated forward pass latencies that make the engine select each draft strategy on any machine.
# Each tuple is (base_seconds, seconds_per_token) for one model. The models are in warm-up order:
# the expert, the amateur, the int8 expert.
LATENCIES_BY_DRAFT_STRATEGY = {
    "amateur_tree": [(1, 0.002), (0.01, 0), (5, 0)],
    "int8_chain": [(1, 0.002), (0.001, 0), (0.01, 0)],
    "shallow_amateur_tree": [(1, 0.002), (0.5, 0), (5, 0)],
    "int8_chain_with_shallow_tree": [(1, 0.002), (0.01, 0), (0.02, 0)],
}


@functools.cache
def get_or_save_model(variant, seed):
    """Return a tiny model, and the temporary directory that holds its checkpoint."""
    directory = tempfile.TemporaryDirectory()
    model = create_tiny_model(variant, seed)
    model.save_pretrained(directory.name)
    return model, directory


class FixedLatencyModel(LatencyModel):
    """A latency model that ignores measurements, so its predictions never change."""

    def record_pass(self, num_tokens, seconds):
        pass


def create_fixed_latency(base_seconds, seconds_per_token):
    return FixedLatencyModel([base_seconds + seconds_per_token * n for n in PROFILED_TOKEN_COUNTS])


def create_engine(
    expert="llama", amateur="gpt2", draft_strategy=None, seeds=(0, 1), device="cpu", **settings
):
    """Return an engine, and the oracle's models by role."""
    saved_models = {EXPERT: get_or_save_model(expert, seeds[0])}
    if amateur:
        saved_models[AMATEUR] = get_or_save_model(amateur, seeds[1])
    sources = {
        role: ModelSource(directory.name, device=device)
        for role, (_, directory) in saved_models.items()
    }
    settings = {
        "speculation": "auto" if draft_strategy else "off",
        "vocab_size": VOCAB_SIZE,
        **settings,
    }
    latency_models = [
        create_fixed_latency(*coefficients)
        for coefficients in LATENCIES_BY_DRAFT_STRATEGY.get(draft_strategy, [])
    ]
    if latency_models and not amateur:
        del latency_models[1]
    with mock.patch("counterpoint.runner.warmup.LatencyModel", side_effect=latency_models):
        engine = load_engine(EngineConfig(sources, **settings))
    return engine, {role: model for role, (model, _) in saved_models.items()}


@dataclass
class RequestResult:
    """The concatenated outputs of one request."""

    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    explanations: list = field(default_factory=list)
    finish_reason: str | None = None
    num_cached_tokens: int = field(default=0, compare=False)
    num_outputs: int = field(default=0, compare=False)


def run_to_completion(engine, requests, before_step=lambda step: None, matchers=None):
    """Return results in the order of `requests`, and assert that every block has been freed."""
    results = defaultdict(RequestResult)
    for _, group in groupby(requests, key=lambda request: request.beams or request.id):
        group = list(group)
        engine.add_requests(group, (matchers or {}).get(group[0].id))
    for step in range(100_000):
        before_step(step)
        if not engine.has_work:
            break
        for output in engine.step().outputs:
            result = results[output.request_id]
            assert result.finish_reason is None
            result.token_ids += output.token_ids
            result.logprobs += output.logprobs
            result.prompt_logprobs += output.prompt_logprobs
            result.explanations += output.explanations
            result.finish_reason = output.finish_reason
            result.num_cached_tokens = output.num_cached_tokens
            result.num_outputs += 1
    assert not engine.has_work
    assert not any(engine.scheduler.get_stats().kv_usage.values())
    return [results[request.id] for request in requests]


def count_forward_passes(role, engine, request):
    """Return the result, and the number of forward passes of model `role` (not its int8 copy)."""
    with mock.patch.object(
        CausalLM, "forward", autospec=True, side_effect=CausalLM.forward
    ) as forward:
        [result] = run_to_completion(engine, [request])
    model = engine.runner.models.states[role].model
    return result, sum(call.args[0] is model for call in forward.call_args_list)


def create_contrastive_request(
    request_id, prompt, max_tokens, amateur_weight=1.0, request_fields=(), **sampling_fields
):
    prompt = tuple(prompt)
    sampling = SamplerConfig(**{"alpha": 0.1, **sampling_fields})
    terms = (ScoreTerm(AMATEUR, prompt, -amateur_weight),)
    request_fields = {"ignore_eos": True, **dict(request_fields)}
    return EngineCoreRequest(request_id, prompt, max_tokens, sampling, terms, **request_fields)


def create_random_requests(rng, count, sampled=False):
    """Return requests with random settings, and prompts that share prefixes."""
    shared_prefix = [rng.randrange(3, VOCAB_SIZE) for _ in range(40)]
    requests = []
    for request_id in range(count):
        prompt = (
            *shared_prefix[: (40, 0, 15, 16, 32, 17)[request_id % 6]],
            *rng.choices(shared_prefix, k=rng.randint(1, 9)),
        )
        amateur_prompt = rng.choice([prompt, prompt, prompt[-1:]])
        amateur_term = ScoreTerm(
            AMATEUR, amateur_prompt, -rng.choice([1, 1 / 3, 2.5]), rng.choice([1, 0.5])
        )
        sampling = SamplerConfig(
            alpha=rng.choice([0, 0.1, 0.5, 0.9]),
            base_weight=rng.choice([1, 1.5]),
            temperature=rng.choice([0, 0.3, 1]) if sampled else 0,
            temperature_schedule=rng.choice([(), ((3, 0.0), (6, 2.0))]) if sampled else (),
            top_k=rng.choice([0, 5]),
            top_p=rng.choice([1, 0.8]),
            min_p=rng.choice([0, 0.2]),
            seed=rng.randrange(3),
            repetition_penalty=rng.choice([1, 1, 1.3]),
            presence_penalty=rng.choice([0, 0, 0.5]),
            frequency_penalty=rng.choice([0, 0, -0.2]),
            logit_bias=rng.choice([(), ((shared_prefix[0], 1.5), (1, 2.0))]),
        )
        expert_term = ScoreTerm(EXPERT, prompt[-2:], 0.4)
        terms = rng.choice([(), (amateur_term,), (amateur_term,), (amateur_term, expert_term)])
        requests.append(
            EngineCoreRequest(
                id=request_id,
                prompt=prompt,
                max_tokens=rng.randint(1, 24),
                sampling=sampling,
                terms=terms,
                stop_token_ids=frozenset(rng.sample(range(VOCAB_SIZE), rng.choice([0, 4]))),
                ignore_eos=rng.random() < 0.5,
                min_tokens=rng.choice([0, 6]),
                logprobs=rng.choice([None, 0, 3]),
                score_prompt=rng.random() < 0.2,
            )
        )
    return requests
