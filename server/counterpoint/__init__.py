"""Contrastive decoding: a Python API and an OpenAI-compatible server."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from counterpoint.entrypoints.llm import LLM
    from counterpoint.frontend.async_llm import AsyncLLM
    from counterpoint.outputs import CompletionOutput, RequestOutput
    from counterpoint.params.contrastive import ContrastiveParams
    from counterpoint.params.sampling import SamplingParams

__all__ = [
    "LLM",
    "AsyncLLM",
    "CompletionOutput",
    "ContrastiveParams",
    "RequestOutput",
    "SamplingParams",
]

# Imported on first use, so that a command or the engine process imports only what it needs.
_MODULES_BY_EXPORT = {
    "LLM": "counterpoint.entrypoints.llm",
    "AsyncLLM": "counterpoint.frontend.async_llm",
    "CompletionOutput": "counterpoint.outputs",
    "ContrastiveParams": "counterpoint.params.contrastive",
    "RequestOutput": "counterpoint.outputs",
    "SamplingParams": "counterpoint.params.sampling",
}

if not TYPE_CHECKING:  # a type checker would otherwise accept any attribute

    def __getattr__(name: str) -> object:
        if name not in _MODULES_BY_EXPORT:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_MODULES_BY_EXPORT[name]), name)


def __dir__() -> list[str]:
    return __all__
