"""The decoding methods to compare, each defined by the request fields that select it."""

from collections.abc import Iterable
from typing import Any, Literal

type RequestFields = dict[str, Any]
MethodName = Literal["greedy", "top-k", "nucleus", "contrastive", "paper"]

METHODS: dict[MethodName, RequestFields] = {
    "greedy": {"contrastive": False, "temperature": 0},
    "top-k": {"contrastive": False, "temperature": 1, "top_k": 50},
    "nucleus": {"contrastive": False, "temperature": 1, "top_p": 0.95},
    "contrastive": {"contrastive": True, "temperature": 0},
    # The GPT-2 settings of "Contrastive Decoding" (Li et al., 2022), with the amateur weight of
    # Su and Xu's replication. See docs/quality.md.
    "paper": {
        "contrastive": {
            "alpha": 0.1,
            "amateur_weight": 0.8,
            "amateur_temperature": 0.5,
            "amateur_context": "last_token",
        },
        "temperature": 0,
        "num_beams": 5,
    },
}


def create_sweep(parameter: str, values: Iterable[float]) -> dict[str, RequestFields]:
    """Return the contrastive method with `parameter` set to each of `values`, by method name."""
    return {
        f"{parameter} {value:g}": {"contrastive": {parameter: value}, "temperature": 0}
        for value in values
    }
