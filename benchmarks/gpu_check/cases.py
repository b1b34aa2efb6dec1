"""The timed cases, and their performance targets."""

from dataclasses import dataclass, replace
from typing import Literal

from benchmarks.gpu_check.client import Json
from benchmarks.gpu_check.weights import ALPHA, SPECULATIVE_AMATEUR_WEIGHT


def build_response_format(schema: Json) -> Json:
    return {"type": "json_schema", "json_schema": {"name": "output", "schema": schema}}


GREEDY: Json = {"contrastive": {"alpha": ALPHA, "amateur_weight": 1}, "temperature": 0}
TOP_P: Json = GREEDY | {"temperature": 0.7, "top_p": 0.9}
CONTRAST_OFF: Json = {"contrastive": False}
SPECULATIVE: Json = {"contrastive": {"alpha": ALPHA, "amateur_weight": SPECULATIVE_AMATEUR_WEIGHT}}
PENALTIES: Json = {"frequency_penalty": 0.5, "repetition_penalty": 1.1}
STRING_ARRAY = {"type": "array", "items": {"type": "string", "maxLength": 20}, "minItems": 200}
JSON_OUTPUT: Json = {"response_format": build_response_format(STRING_ARRAY), "ignore_eos": False}


@dataclass(frozen=True)
class Case:
    """One timed workload: the number, shape and arrival pattern of its requests."""

    name: str
    request_count: int
    fields: Json  # added to each request body
    prompt_length: int = 128
    output_length: int = 128
    # "burst" sends all requests at once. "stall" adds one long prompt while they decode.
    arrival_pattern: Literal["burst", "poisson", "stall"] = "burst"
    requests_per_second: float = 32  # for "poisson"
    long_prompt_length: int = 30000  # for "stall"
    uses_shared_ids: bool = False  # True draws the prompt from `VocabularyLayout.shared_ids`.
    repeat_count: int | None = None  # If None, it is chosen from the first run's duration.

    @property
    def label(self) -> str:
        return f"{self.name} c={self.request_count} {self.prompt_length}/{self.output_length}"

    @property
    def has_verifiable_streams(self) -> bool:
        return self.arrival_pattern != "stall" and self.output_length > 0 and "n" not in self.fields

    def shrink_for_dry_run(self) -> "Case":
        return replace(
            self,
            request_count=min(self.request_count, 2),
            prompt_length=4,
            output_length=min(self.output_length, 16 if self.arrival_pattern == "stall" else 2),
            long_prompt_length=24,
            repeat_count=1,
        )


WARMUP = Case("warmup", 4, TOP_P, output_length=16, repeat_count=1)
# These cases also run with `--speculation off`.
SPECULATION_CASES = [
    Case("greedy", 1, GREEDY),
    Case("speculative", 1, GREEDY | SPECULATIVE, uses_shared_ids=True, repeat_count=7),
    Case("greedy", 32, GREEDY),
    Case("greedy", 256, GREEDY),
]
# The cases with targets come first, in case the run is interrupted.
CASES = [
    *SPECULATION_CASES,
    Case("penalties", 256, TOP_P | PENALTIES),
    Case("top_p", 32, TOP_P),
    Case("json", 32, TOP_P | JSON_OUTPUT),
    Case("long", 128, TOP_P, 1024, 256),
    *(Case("prefill", 1, GREEDY, length, 1) for length in (128, 2048, 8192, 30000)),
    Case("stall", 32, GREEDY, output_length=1024, arrival_pattern="stall"),
    Case("poisson", 200, TOP_P, arrival_pattern="poisson"),
    Case("context", 1, TOP_P, 16384),
    Case("speculative top_p", 1, TOP_P | SPECULATIVE, uses_shared_ids=True),
    Case("speculative", 32, GREEDY | SPECULATIVE, uses_shared_ids=True),
    *(Case("top_p", count, TOP_P) for count in (1, 256)),
    *(Case("greedy off", count, GREEDY | CONTRAST_OFF) for count in (1, 32, 256)),
    *(Case("top_p off", count, TOP_P | CONTRAST_OFF) for count in (1, 32, 256)),
    Case("logprobs", 256, GREEDY | {"logprobs": 5}),
    Case("beams", 8, GREEDY | {"num_beams": 4}),
    Case("n=4", 8, TOP_P | {"n": 4}),
    Case("long off", 128, TOP_P | CONTRAST_OFF, 1024, 256),
    Case("prefill off", 1, GREEDY | CONTRAST_OFF, 8192, 1),
    Case("scoring", 16, GREEDY | {"echo": True, "logprobs": 1}, 1024, 0),
]

# Case label -> (metric, target on an H200). A throughput is a minimum, and a latency is a maximum.
TARGETS = {
    "greedy c=1 128/128": ("tokens_per_s", 180),
    "speculative c=1 128/128": ("tokens_per_s", 320),
    "greedy c=32 128/128": ("tokens_per_s", 4300),
    "greedy c=256 128/128": ("tokens_per_s", 13000),
    "penalties c=256 128/128": ("tokens_per_s", 12000),
    "long c=128 1024/256": ("tokens_per_s", 4200),
    "stall c=32 128/1024": ("max_gap_ms", 150),
    "prefill c=1 128/1": ("ttft_ms", 15),
    "prefill c=1 30000/1": ("ttft_ms", 1400),
}
JSON_LABEL, JSON_BASELINE_LABEL = "json c=32 128/128", "top_p c=32 128/128"
MAX_JSON_TPOT_RATIO = 1.15


def compare_with_target(label: str, values: dict[str, float], device_name: str) -> dict[str, str]:
    """Return the report's `target` field, or {} if the case has no target on this device.

    An H100 has 0.7 times the memory bandwidth of an H200, so its targets are scaled accordingly.
    """
    is_h100 = "H100" in device_name
    if label not in TARGETS or not (is_h100 or "H200" in device_name):
        return {}
    metric, h200_target = TARGETS[label]
    if metric == "tokens_per_s":
        target = h200_target * (0.7 if is_h100 else 1)
        return format_target_result(target, values[metric] >= target)
    target = h200_target * (1.4 if is_h100 else 1)
    return format_target_result(target, values[metric] <= target)


def format_target_result(target: float, is_met: bool) -> dict[str, str]:
    return {"target": f"{target:g}:{'met' if is_met else 'MISSED'}"}
