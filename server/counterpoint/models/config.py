"""The dimensions of a model that serving depends on, read from its transformers config."""

from dataclasses import dataclass
from typing import Any

from counterpoint.models.architectures import ARCHITECTURES


@dataclass(frozen=True)
class ModelConfig:
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    vocab_size: int
    max_model_len: int

    @staticmethod
    def from_config(hf_config: Any) -> "ModelConfig":
        num_heads = hf_config.num_attention_heads
        reads_kv_heads_and_head_dim = ARCHITECTURES[
            hf_config.model_type
        ].reads_kv_heads_and_head_dim
        config_dict = hf_config.to_dict() if reads_kv_heads_and_head_dim else {}
        return ModelConfig(
            num_layers=hf_config.num_hidden_layers,
            num_heads=num_heads,
            num_kv_heads=config_dict.get("num_key_value_heads") or num_heads,
            head_dim=config_dict.get("head_dim") or hf_config.hidden_size // num_heads,
            vocab_size=hf_config.vocab_size,
            max_model_len=_get_max_model_len(hf_config),
        )

    @property
    def kv_elements_per_token(self) -> int:
        return 2 * self.num_layers * self.num_kv_heads * self.head_dim


def _get_max_model_len(hf_config: Any) -> int:
    """Return the longest sequence whose RoPE frequencies do not depend on the rest of its batch.

    Past their original lengths, LongRoPE and dynamic RoPE change frequencies for the whole batch.
    Dynamic RoPE's original length is `max_position_embeddings`.
    """
    rope_parameters = getattr(hf_config, "rope_parameters", None) or {}
    per_layer_type = [value for value in rope_parameters.values() if isinstance(value, dict)]
    original_lengths = [
        parameters["original_max_position_embeddings"]
        for parameters in per_layer_type or [rope_parameters]
        if parameters.get("rope_type") == "longrope"
    ]
    return int(min([hf_config.max_position_embeddings, *original_lengths]))
