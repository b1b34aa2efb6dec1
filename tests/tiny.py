"""Tiny random models of every supported architecture, with their optional features enabled."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCAB_SIZE = 101
MAX_MODEL_LEN = 128
EOS_TOKEN_ID = 1

_COMMON_SETTINGS = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": MAX_MODEL_LEN,
    "bos_token_id": 0,
    "eos_token_id": EOS_TOKEN_ID,
    "pad_token_id": 2,
}
_LLAMA_SETTINGS = {"intermediate_size": 72, "num_key_value_heads": 2}
_MIXED_LAYER_TYPES = {"layer_types": ["sliding_attention", "full_attention"]}
_GEMMA_SETTINGS = {
    **_LLAMA_SETTINGS,
    **_MIXED_LAYER_TYPES,
    "head_dim": 24,
    "sliding_window": 7,
    "query_pre_attn_scalar": 9,
}
_LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "short_factor": [1.0, 1.2, 1.4, 1.6, 1.8],
    "long_factor": [2.0, 4.0, 6.0, 8.0, 10.0],
    "original_max_position_embeddings": MAX_MODEL_LEN,
}

# name: (model type, settings)
VARIANTS = {
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "opt": ("opt", {"ffn_dim": 72}),
    "opt-post-norm": (
        "opt",
        {"ffn_dim": 72, "do_layer_norm_before": False, "word_embed_proj_dim": 24},
    ),
    "neox": ("gpt_neox", {"intermediate_size": 72, "hidden_size": 160, "num_attention_heads": 2}),
    "neox-serial": ("gpt_neox", {"intermediate_size": 72, "use_parallel_residual": False}),
    "llama": (
        "llama",
        {**_LLAMA_SETTINGS, "attention_bias": True, "mlp_bias": True, "vocab_size": 112},
    ),
    "mistral": ("mistral", {**_LLAMA_SETTINGS, "sliding_window": 5}),
    "qwen2": (
        "qwen2",
        {**_LLAMA_SETTINGS, **_MIXED_LAYER_TYPES, "use_sliding_window": True, "sliding_window": 19},
    ),
    "qwen3": ("qwen3", {**_LLAMA_SETTINGS, "head_dim": 32, "num_key_value_heads": 1}),
    "gemma2": (
        "gemma2",
        {**_GEMMA_SETTINGS, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "gemma3": ("gemma3_text", {**_GEMMA_SETTINGS, "final_logit_softcapping": 3.0}),
    "phi3": (
        "phi3",
        {
            **_LLAMA_SETTINGS,
            "sliding_window": 11,
            "max_position_embeddings": 4 * MAX_MODEL_LEN,
            "original_max_position_embeddings": MAX_MODEL_LEN,
            "rope_parameters": _LONG_ROPE,
        },
    ),
}


def randomize_weights(model, seed):
    """Use values large enough that every parameter, including norms and biases, affects logits."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            is_norm_weight = weight.ndim == 1 and name.endswith("weight")
            if is_norm_weight:
                weight.add_(0.2 * noise)
            else:
                weight.copy_(1.5 * noise / weight.shape[-1] ** 0.5)
    return model.eval().requires_grad_(False)


def create_tiny_model(variant, seed=0, **settings):
    """Return a transformers model with random weights and eager attention, for use as an oracle."""
    model_type, variant_settings = VARIANTS[variant]
    config = AutoConfig.for_model(
        model_type, **{**_COMMON_SETTINGS, **variant_settings, **settings}
    )
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return randomize_weights(model, seed)
