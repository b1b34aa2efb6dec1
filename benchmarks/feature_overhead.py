"""Throughput cost of a JSON schema and of top-5 logprobs: `python -m benchmarks.feature_overhead`.

A schema changes the generated text, and therefore the speedup from speculative decoding. To keep
the texts similar, every prompt asks for JSON, including that of the baseline request, which uses
neither feature. To measure only the cost of the grammar bitmasks, start the server with
`--speculation off`.
"""

import argparse
import sys
from collections import deque
from collections.abc import Sequence
from operator import truediv
from statistics import median
from typing import Any

from benchmarks.load import LoadGenerator, parse_http_url, parse_positive_int
from benchmarks.workloads import CHAT, NEW_TOKENS, WARMUP_TOKENS, BenchmarkError, read_prompts

_ITEM_SCHEMA = {
    "type": "object",
    "properties": {"step": {"type": "integer"}, "text": {"type": "string"}},
    "required": ["step", "text"],
    "additionalProperties": False,
}
# 100 items cannot fit in max_tokens, so every response is as long as a baseline response.
_SCHEMA = {"type": "array", "items": _ITEM_SCHEMA, "minItems": 100}
_PROMPT_SUFFIX = '\nAnswer with a JSON array of objects, each with a "step" number and a "text".'

FEATURES: dict[str, dict[str, Any]] = {
    "baseline": {},
    "JSON schema": {
        "response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}},
        "ignore_eos": False,
    },
    "top-5 logprobs": {"logprobs": True, "top_logprobs": 5},
}


def measure_throughputs(
    url: str, prompts: Sequence[str], max_tokens: int, num_rounds: int
) -> dict[str, list[float]]:
    """Return each feature's tokens per second in each round, with one client per prompt."""
    generators = deque(
        (name, LoadGenerator(url, chat=True, extra_body=body)) for name, body in FEATURES.items()
    )
    # The warmup compiles the schema and fills the prefix cache, so the rounds time only decoding.
    for _, generator in generators:
        generator.run_round(prompts, len(prompts), WARMUP_TOKENS)
    throughputs: dict[str, list[float]] = {name: [] for name in FEATURES}
    for _ in range(num_rounds):
        for name, generator in generators:
            metrics = generator.run_round(prompts, len(prompts), max_tokens)
            if metrics.num_output_tokens != len(prompts) * max_tokens:
                raise BenchmarkError(
                    f"A response ({name}) ended before {max_tokens} tokens; lower --max-tokens."
                )
            throughputs[name].append(metrics.throughput)
        generators.rotate()  # so that no feature always runs first
    return throughputs


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.feature_overhead",
        description="Time the same chat requests with and without each feature, interleaved.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add_flag = parser.add_argument
    add_flag("--url", type=parse_http_url, default="http://127.0.0.1:8000/v1", help="API base URL")
    add_flag("--clients", type=parse_positive_int, default=8, help="concurrent requests")
    add_flag("--max-tokens", type=parse_positive_int, default=NEW_TOKENS, help="per request")
    add_flag("--rounds", type=parse_positive_int, default=3, help="the median is reported")
    args = parser.parse_args(argv)

    prompts = [prompt + _PROMPT_SUFFIX for prompt in read_prompts("held-out", CHAT)[: args.clients]]
    if len(prompts) < args.clients:
        raise BenchmarkError(f"--clients ({args.clients}) exceeds the {len(prompts)} prompts.")
    results = measure_throughputs(args.url, prompts, args.max_tokens, args.rounds)
    for name, throughputs in results.items():
        # Divide by the baseline throughput of the same round, to cancel drift in machine speed.
        relative_change = median(map(truediv, throughputs, results["baseline"])) - 1
        value_range = f"{min(throughputs):.1f} to {max(throughputs):.1f}"
        summary = f"{median(throughputs):6.1f} tokens/s ({value_range})"
        print(f"{name:15} {summary} {relative_change:+.1%}")


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(str(error))
