"""The startup check: the GPU backend serves a model only if it matches the reference backend."""

import logging
import random
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from counterpoint.backends.reference import create_reference_model
from counterpoint.models.batch import SequenceInput
from counterpoint.models.causal_lm import CausalLM

logger = logging.getLogger(__name__)

# The largest root-mean-square error of a row of logits, relative to its standard deviation.
TOLERANCES = {torch.float32: 0.002, torch.float16: 0.03, torch.bfloat16: 0.12}
_TEST_GRAPH_SIZES = (1, 4, 8)
_EMULATED_GRAPH_SIZES = (1, 4, 8)


def load_cuda_model(hf_model: Any, enforce_eager: bool = False) -> CausalLM:
    def create_model() -> CausalLM:
        from counterpoint.backends.cuda import causal_lm  # Triton may not be installed

        sizes = causal_lm.GRAPH_SIZES if hf_model.device.type == "cuda" else _EMULATED_GRAPH_SIZES
        return causal_lm.create_cuda_model(hf_model, () if enforce_eager else sizes)

    return select_validated_backend(hf_model, create_model)


def select_validated_backend(hf_model: Any, create_model: Callable[[], CausalLM]) -> CausalLM:
    """Return `create_model()` if its logits match the reference model's within TOLERANCES.

    If they differ, or if creating or running the model raises, return the reference model.
    """
    reference = create_reference_model(hf_model)
    expected = compute_test_logits(reference)
    try:
        model = test_model = create_model()
        if getattr(model, "graph_sizes", None):
            test_model = replace(model, graph_sizes=_TEST_GRAPH_SIZES)  # type: ignore[call-arg]
        errors = (compute_test_logits(test_model) - expected) / expected.std(dim=-1, keepdim=True)
        error = errors.square().mean(dim=-1).sqrt().max().item()
        tolerance = TOLERANCES[hf_model.dtype]
        if error <= tolerance:
            return model
        reason = f"the relative error of its logits is {error:.1%}, over the limit {tolerance:.1%}"
    except Exception as failure:
        reason = f"it raised {failure!r}"
    logger.error(
        "The GPU backend failed its self-test for %s: %s. Falling back to plain torch, which is "
        "much slower.",
        hf_model.name_or_path,
        reason,
    )
    for module in hf_model.modules():
        module._compiled_call_impl = None  # undoes `compile_layers`
    return reference


def compute_test_logits(model: CausalLM) -> Tensor:
    """Run prefill, a draft tree, a KV copy, and padded and unpadded decode steps."""
    rng, vocab_size = random.Random(0), model.config.vocab_size
    kv_cache, blocks = model.create_kv_cache(16, 16), rng.sample(range(16), 16)
    model.capture_graphs(kv_cache)
    long_table, short_table, empty_table = blocks[:8], blocks[8:12], blocks[12:]

    def run_forward(*sequences: tuple[Any, ...]) -> Tensor:
        """Run random tokens. Each sequence is a `SequenceInput` tuple with a count for `token_ids`.

        That is: (token count, start, block_table, num_logits[, tree_paths, prefix_length]).
        """
        inputs = [
            SequenceInput(rng.choices(range(vocab_size), k=n), *rest) for n, *rest in sequences
        ]
        return model.forward(inputs, kv_cache)

    hidden = [
        run_forward((70, 0, long_table, 3), (5, 0, short_table, 1)),
        # The long sequence adds a token at KV index 70, and draft tree nodes at 71, 72 and 73.
        run_forward((4, 70, long_table, 4, [[71], [72], [72, 73]], 71), (1, 5, short_table, 1)),
    ]
    # Accept the path [72, 73]: copy its KV to indices 71 and 72. Block 4 starts at KV index 64.
    block_start = long_table[4] * 16
    kv_cache.copy_slots([block_start + 8, block_start + 9], [block_start + 7, block_start + 8])
    hidden.append(
        run_forward((1, 73, long_table, 1), (1, 6, short_table, 1), (1, 0, empty_table, 1))
    )
    hidden.append(run_forward((1, 74, long_table, 1)))
    return model.compute_logits(torch.cat(hidden))
