"""Creates a randomly initialized model, or loads a pretrained model for fine-tuning."""

import logging
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from counterpoint.errors import StartupError, translate_load_errors
from counterpoint.models.loader import Checkpoint
from counterpoint.text.tokenizer import Tokenizer
from counterpoint.training.config import ModelSize

logger = logging.getLogger(__name__)


def create_model(
    expert: Checkpoint, tokenizer: Tokenizer, size: ModelSize, sequence_length: int
) -> Any:
    """Create a decoder with rotary embeddings and a sliding window of `sequence_length` tokens.

    At any context length, attention then sees only relative positions that occurred in training,
    and a longer context adds no parameters. Mistral is transformers' simplest such architecture.
    """
    config = AutoConfig.for_model(
        "mistral",
        vocab_size=len(tokenizer.vocabulary),
        num_hidden_layers=size.num_layers,
        hidden_size=size.hidden_size,
        intermediate_size=3 * size.hidden_size,
        num_attention_heads=size.num_heads,
        num_key_value_heads=size.num_heads,
        max_position_embeddings=size.context_length or _get_context_length(expert),
        sliding_window=sequence_length,
        tie_word_embeddings=True,
        bos_token_id=tokenizer.bos_id,
        eos_token_id=tokenizer.eos_id,
    )
    return AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]


def load_pretrained_model(
    name: str, expert: Checkpoint, tokenizer: Tokenizer, sequence_length: int
) -> Any:
    """Load `name` for fine-tuning, after the checks that the server will apply to the result."""
    checkpoint = Checkpoint.from_name(name, {})
    tokenizer.check_compatibility(Tokenizer.load(name, {}))
    context_length = _get_context_length(checkpoint)
    if sequence_length > context_length:
        raise StartupError(
            f"--row-tokens ({sequence_length}) exceeds the context length of {name} "
            f"({context_length})."
        )
    if context_length < _get_context_length(expert):
        logger.warning("%s will limit the served context length to %d.", name, context_length)
    with translate_load_errors(name):
        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **checkpoint.kwargs)


def _get_context_length(checkpoint: Checkpoint) -> int:
    return int(checkpoint.config.get_text_config().max_position_embeddings)
