"""The benchmarked model pairs and their prompt sets."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from math import ceil
from pathlib import Path

NEW_TOKENS = 64
WARMUP_TOKENS = 8
ALPHA = 0.1
# Both sets are LLM-generated. Published results use "held-out", which is never used for tuning.
PROMPT_SETS = ("held-out", "tuning")


class BenchmarkError(Exception):
    """An expected failure, printed without a traceback."""


@dataclass(frozen=True)
class Workload:
    name: str
    expert: str
    amateur: str
    chat: bool
    amateur_weight: float
    weight_dtypes: tuple[str, ...]  # the first is the checkpoint's dtype

    @property
    def checkpoint_dtype(self) -> str:
        return self.weight_dtypes[0]


STORY = Workload(
    name="story",
    expert="openai-community/gpt2-large",
    amateur="openai-community/gpt2",
    chat=False,
    amateur_weight=1.0,
    weight_dtypes=("fp32", "fp16", "int8"),
)
CHAT = Workload(
    name="chat",
    expert="HuggingFaceTB/SmolLM2-1.7B-Instruct",
    amateur="HuggingFaceTB/SmolLM2-135M-Instruct",
    chat=True,
    amateur_weight=1 / 3,
    weight_dtypes=("bf16",),
)
WORKLOADS = {workload.name: workload for workload in (STORY, CHAT)}


@dataclass(frozen=True)
class PromptPartition:
    """The prompts for one client count. They are distinct, to avoid prefix-cache hits."""

    warmup: Sequence[str]
    rounds: Sequence[Sequence[str]]


def read_prompts(source: str, workload: Workload) -> list[str]:
    """Return the distinct prompts of `source`: a name in `PROMPT_SETS`, or a JSONL file's path."""
    path = Path(source)
    if source in PROMPT_SETS:
        path = Path(__file__).parent / "prompts" / f"{workload.name}-{source}.jsonl"
    try:
        lines = path.read_bytes().splitlines()
    except OSError as error:
        raise BenchmarkError(f"Cannot read {path}: {error.strerror}.") from error

    prompts = []
    for line_number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            prompt = json.loads(line)["prompt"]
        except (ValueError, KeyError, TypeError):
            prompt = None
        if not isinstance(prompt, str) or not prompt.strip():
            raise BenchmarkError(f'{path}, line {line_number}: expected {{"prompt": "some text"}}.')
        prompts.append(prompt)
    return list(dict.fromkeys(prompts))


def partition_prompts(
    prompts: Sequence[str], client_counts: Iterable[int], num_rounds: int, min_requests: int
) -> dict[int, PromptPartition]:
    """Split `prompts` into one disjoint partition per client count.

    A round has `min_requests` prompts, rounded up to a multiple of the client count.
    """
    round_sizes = {count: count * ceil(min_requests / count) for count in sorted(client_counts)}
    num_required = sum(1 + size * num_rounds for size in round_sizes.values())
    if num_required > len(prompts):
        raise BenchmarkError(
            f"This run needs {num_required} distinct prompts and has {len(prompts)}: "
            "lower --clients, --repeats or --requests, or provide more with --prompts FILE."
        )
    unused_prompts = iter(prompts)
    partitions = {}
    for num_clients, round_size in round_sizes.items():
        warmup = [next(unused_prompts)]
        rounds = [list(islice(unused_prompts, round_size)) for _ in range(num_rounds)]
        partitions[num_clients] = PromptPartition(warmup, rounds)
    return partitions
