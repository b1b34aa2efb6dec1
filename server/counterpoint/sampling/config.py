"""The parameters that determine how one sequence's tokens are sampled."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

GREEDY_TEMPERATURE_EPS = 1e-6  # float32 scores cannot distinguish a lower temperature from 0


@dataclass(frozen=True)
class SamplerConfig:
    """One sequence's sampling parameters. The defaults select the expert's top-1 token."""

    alpha: float = 0.0
    base_weight: float = 1.0
    temperature: float = 0.0
    # (first output position, temperature) pairs, in ascending order.
    temperature_schedule: tuple[tuple[int, float], ...] = ()
    top_k: int = 0  # 0 disables it
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    choice_index: int = 0  # among a request's `n` sequences
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()

    @cached_property
    def has_logit_adjustments(self) -> bool:
        """Whether any penalty or bias is set."""
        additive = self.presence_penalty or self.frequency_penalty or self.logit_bias
        return bool(additive) or self.repetition_penalty != 1

    @cached_property
    def rng_key(self) -> int:
        """A signed 64-bit hash of `seed` and `choice_index`."""
        text = b"%x %x" % (self.seed, self.choice_index)
        return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), signed=True)

    def get_temperature(self, output_position: int) -> float:
        for start, temperature in reversed(self.temperature_schedule):
            if start <= output_position:
                return temperature
        return self.temperature
