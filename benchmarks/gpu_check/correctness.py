"""The correctness check: every request type, sent concurrently and alone."""

import asyncio
import math
import random
import statistics
from typing import NamedTuple

from benchmarks.gpu_check.cases import (
    CONTRAST_OFF,
    GREEDY,
    SPECULATIVE,
    TOP_P,
    build_response_format,
)
from benchmarks.gpu_check.client import Client, Json, compute_acceptance_stats
from benchmarks.gpu_check.oracle import Errors, Oracle
from benchmarks.gpu_check.report import Report
from benchmarks.gpu_check.tokenizer import EOS_TOKEN_ID, VocabularyLayout

PREFIX_CACHE = "prefix cache"
SCHEMA = {
    "type": "array",
    "items": {
        "type": "object",
        "properties": {"name": {"type": "string", "maxLength": 20}, "size": {"enum": [1, 2, 3]}},
        "required": ["name", "size"],
        "additionalProperties": False,
    },
    "minItems": 8,
}


class CheckConfig(NamedTuple):
    """The request lengths, tolerances and timeout of the correctness check."""

    prompt_length: int
    long_prompt_length: int
    cached_prefix_length: int
    output_length: int
    max_error: float  # for one token or logprob, in logit units
    max_rms_error: float  # for all logprobs of one request type
    # In seconds. It applies separately to the concurrent requests as a group, to the standalone
    # requests as a group, and to each timed case.
    timeout: float
    standalone_request_types: tuple[str, ...] | None = None  # types also sent alone; None means all


# The logits have a standard deviation of 4. With 32 layers, bfloat16 changes a logprob by 0.08
# (RMS) in the independent region and by 0.04 in the shared one, in the server and in the oracle.
# `weights.py` defines these two regions of the vocabulary.
SHARED_REGION_TOLERANCE_SCALE = 0.5
BFLOAT16_CHECK = CheckConfig(75, 5000, 300, 32, max_error=1.0, max_rms_error=0.25, timeout=60)
DRY_RUN_CHECK = CheckConfig(
    3,
    40,
    17,
    4,
    max_error=0.01,
    max_rms_error=0.01,
    timeout=300,
    standalone_request_types=("speculative",),
)


def build_request_bodies(oracle: Oracle, config: CheckConfig, seed: str) -> dict[str, Json]:
    """Return a body for each request type. Prompts from different seeds share no prefix."""
    generator, layout = random.Random(seed), VocabularyLayout(len(oracle.tokenizer))

    def sample_prompt(token_ids: range = layout.independent_ids) -> list[int]:
        length = config.prompt_length + generator.randrange(config.prompt_length)
        return generator.choices(token_ids, k=length)

    def build_penalties(token_ids: range) -> Json:
        """Return request fields with penalties.

        Penalties affect only repeated tokens, so `logit_bias` forces repetition.
        """
        prompt = sample_prompt(token_ids)
        biased_ids = [*prompt[:2], *generator.sample(token_ids, 4)]
        return {
            "prompt": prompt,
            "logit_bias": {str(token_id): 20 for token_id in biased_ids},
            "frequency_penalty": 1.0,
            "presence_penalty": 1.5,
            "repetition_penalty": 1.5,
        }

    def build_contrastive_fields(**fields: object) -> Json:
        return {"contrastive": GREEDY["contrastive"] | fields}

    def build_speculative_fields() -> Json:
        return SPECULATIVE | {"prompt": sample_prompt(layout.shared_ids)}

    terms = [
        {"model": "expert", "weight": -0.5, "prompt": sample_prompt()},
        {"model": "amateur", "weight": 0.25, "prompt": sample_prompt()},
    ]
    long_prompt = generator.choices(layout.independent_ids, k=config.long_prompt_length)
    prefix = generator.choices(layout.independent_ids, k=config.cached_prefix_length)
    bias = {str(token_id): 40 for token_id in generator.sample(layout.independent_ids, 2)}
    fields_by_request_type: dict[str, Json] = {
        "greedy": {},
        "contrast off": CONTRAST_OFF,
        "top_p": TOP_P,
        "top_p contrast off": TOP_P | CONTRAST_OFF,
        "top_k": {"temperature": 2, "top_k": 3},
        "penalties": build_penalties(layout.independent_ids),
        # The bias leaves two plausible tokens, so drafts are accepted even in the independent
        # region, where errors in attention change the logits most.
        "logit_bias": {"logit_bias": bias, "logprobs": 1},
        "min_tokens": {
            "logit_bias": {str(EOS_TOKEN_ID): 100},
            "min_tokens": config.output_length // 2,
        },
        "logprobs": {"logprobs": 5},
        "echo": {"echo": True, "logprobs": 1, "max_tokens": 0},
        "explain": build_contrastive_fields(explain=3),
        "json": TOP_P | {"response_format": build_response_format(SCHEMA)},
        "n": {"temperature": 1, "n": 3, "logprobs": 1},
        "beams": {"num_beams": 3, "n": 2, "logprobs": 1},
        "terms": build_contrastive_fields(terms=terms, base_weight=1.5),
        "last_token": build_contrastive_fields(
            amateur_context="last_token", amateur_temperature=0.5
        ),
        "chat": {
            "messages": [{"role": "user", "content": oracle.tokenizer.decode(sample_prompt())}]
        },
        "long prompt": {"prompt": long_prompt, "logprobs": 1},
        PREFIX_CACHE: {"prompt": prefix + sample_prompt(), "logprobs": 1},
        "speculative": build_speculative_fields(),
        "speculative top_p": TOP_P | build_speculative_fields(),
        "speculative logprobs": build_speculative_fields() | {"logprobs": 5},
        "speculative penalties": SPECULATIVE | build_penalties(layout.shared_ids),
    }
    bodies = {}
    for name, fields in fields_by_request_type.items():
        defaults = GREEDY | {"max_tokens": config.output_length, "seed": generator.getrandbits(31)}
        bodies[name] = defaults | ({} if "messages" in fields else {"prompt": sample_prompt()})
        bodies[name] |= fields
    return bodies


async def run_check(
    client: Client, oracle: Oracle, config: CheckConfig, report: Report, label_suffix: str
) -> None:
    """Report the worst errors of each request type."""

    async def send_request(name: str, body: Json, deadline: float) -> Json | Exception:
        try:
            async with asyncio.timeout_at(deadline):
                if name == PREFIX_CACHE:
                    prefix = body["prompt"][: config.cached_prefix_length]
                    await client.fetch_completion(body | {"prompt": prefix, "max_tokens": 1})
                return await client.fetch_completion(body)
        except Exception as error:
            return error

    get_time = asyncio.get_running_loop().time
    async with asyncio.timeout(config.timeout):
        initial_metrics = await client.fetch_metrics()
    concurrent_bodies = build_request_bodies(oracle, config, "concurrent")
    deadline = get_time() + config.timeout
    responses = await asyncio.gather(
        *(send_request(name, body, deadline) for name, body in concurrent_bodies.items())
    )
    exchanges = {
        name: {"concurrent": (body, response)}
        for (name, body), response in zip(concurrent_bodies.items(), responses, strict=True)
    }
    deadline = get_time() + config.timeout
    for name, body in build_request_bodies(oracle, config, "alone").items():
        if config.standalone_request_types is None or name in config.standalone_request_types:
            exchanges[name]["alone"] = body, await send_request(name, body, deadline)

    for name, exchanges_by_mode in exchanges.items():
        label = f"check {name}{label_suffix}"
        with report.catch_failure(label):
            errors = {
                mode: _verify_exchange(oracle, name, mode, *exchange)
                for mode, exchange in exchanges_by_mode.items()
            }
            values, passed = summarize_errors(errors, config, name.startswith("speculative"))
            report.add_result(label, values, failed=not passed)
    async with asyncio.timeout(config.timeout):
        acceptance = compute_acceptance_stats(initial_metrics, await client.fetch_metrics())
    report.add_result(f"drafts in the check{label_suffix}", acceptance)


def summarize_errors(
    errors_by_mode: dict[str, Errors], config: CheckConfig, uses_shared_ids: bool
) -> tuple[dict[str, float], bool]:
    """Return the worst errors, and whether all are within the tolerances. A NaN error fails."""
    scale = SHARED_REGION_TOLERANCE_SCALE if uses_shared_ids else 1
    values, logprob_errors, passed = {}, [], True
    for mode, errors in errors_by_mode.items():
        logprob_errors += errors.logprob
        for kind, entries in ("selection", errors.selection), ("logprob", errors.logprob):
            if entries:
                values[f"{mode}_{kind}"] = max(entries)
                passed &= all(entry <= scale * config.max_error for entry in entries)
    if logprob_errors:
        values["logprob_rms"] = math.sqrt(statistics.fmean(error**2 for error in logprob_errors))
        passed &= values["logprob_rms"] <= scale * config.max_rms_error
    return values, passed


def _verify_exchange(
    oracle: Oracle, name: str, mode: str, body: Json, response: Json | Exception
) -> Errors:
    if isinstance(response, Exception):
        raise RuntimeError(f"The {mode} request failed: {response!r}")
    if name == PREFIX_CACHE and not response["usage"]["prompt_tokens_details"]["cached_tokens"]:
        raise RuntimeError(f"cached_tokens is 0 in the {mode} request.")
    return oracle.verify_response(body, response)
