"""Runs `counterpoint` with forward passes that fail or hang on given prompts.

It also cycles through every draft strategy.
"""

import sys
import time

from counterpoint.entrypoints.cli.main import main
from counterpoint.models.causal_lm import CausalLM
from counterpoint.runner import warmup
from tests.engine.engine_helpers import LATENCIES_BY_DRAFT_STRATEGY, create_fixed_latency

# These prompts share no prefix with the chat template. Otherwise a prefix cache hit would remove
# their first tokens from the forward pass, and `forward_with_faults` would not recognize them.
FAILING_PROMPT, HANGING_PROMPT = [0, 1] * 4, [0, 0, 1, 1] * 2
HANG_SECONDS = 16  # longer than the soak test's --step-timeout plus the watchdog's interval


class AlternatingLatencyModel:
    """A latency model that favors a different draft strategy each second.

    A tiny model's measured latencies would disable drafting.
    """

    def __init__(self, coefficients):
        self._latency_models = [create_fixed_latency(*pair) for pair in coefficients]

    def __getattr__(self, name):
        return getattr(
            self._latency_models[int(time.monotonic()) % len(self._latency_models)], name
        )


def forward_with_faults(model, inputs, kv_cache, forward=CausalLM.forward):
    # Compare only 7 of the 8 tokens, since a prefill chunk excludes the last prompt token.
    prefixes = [list(seq_input.token_ids[:7]) for seq_input in inputs if seq_input.start == 0]
    if FAILING_PROMPT[:7] in prefixes:
        raise RuntimeError("The soak test injected this failure.")
    if HANGING_PROMPT[:7] in prefixes:
        time.sleep(HANG_SECONDS)
    return forward(model, inputs, kv_cache)


if __name__ == "__main__":
    CausalLM.forward = forward_with_faults
    latency_models = map(
        AlternatingLatencyModel, zip(*LATENCIES_BY_DRAFT_STRATEGY.values(), strict=True)
    )
    warmup.LatencyModel = lambda _: next(latency_models)
    sys.exit(main())
