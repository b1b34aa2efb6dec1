"""The transformers baseline matches unbatched contrastive decoding without a KV cache."""

import pytest
import torch
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig

from benchmarks.baselines.plain_transformers import generate_tokens

PROMPTS = [[5], [7, 3, 0, 9, 11, 2, 40], [1, 2, 3]]


def create_tiny_model(config_class, seed, vocab_size=64):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    token_config = {"vocab_size": vocab_size, "bos_token_id": 1, "eos_token_id": 2}
    mlp_config = {"intermediate_size": 48} if config_class is LlamaConfig else {}
    config = config_class(initializer_range=0.3, **sizes, **token_config, **mlp_config)
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(config).eval()


@torch.inference_mode()
def generate_reference(expert, amateur, prompt, max_tokens, alpha, weight):
    tokens = list(prompt)
    for _ in range(max_tokens):
        expert_probs, amateur_probs = (
            model(torch.tensor([tokens]), use_cache=False).logits[0, -1].double().softmax(-1)
            for model in (expert, amateur)
        )
        threshold = alpha * expert_probs.max()
        plausible = [token for token, prob in enumerate(expert_probs) if prob >= threshold]
        tokens.append(
            max(plausible, key=lambda token: expert_probs[token] / amateur_probs[token] ** weight)
        )
    return tokens[len(prompt) :]


@pytest.mark.parametrize("config_class", [GPT2Config, LlamaConfig])
@pytest.mark.parametrize(("alpha", "weight"), [(0.1, 1.0), (0.1, 1 / 3), (0.0, 1.0), (1.0, 1.0)])
def test_padded_batch_with_kv_cache_matches_the_reference(config_class, alpha, weight):
    expert = create_tiny_model(config_class, seed=0)
    amateur = create_tiny_model(config_class, seed=1)
    expected = [
        generate_reference(expert, amateur, prompt, 12, alpha, weight) for prompt in PROMPTS
    ]
    assert generate_tokens(expert, amateur, PROMPTS, 12, alpha, weight) == expected


def test_models_may_differ_in_architecture_and_lm_head_padding():
    expert = create_tiny_model(LlamaConfig, seed=0)
    amateur = create_tiny_model(GPT2Config, seed=1, vocab_size=72)
    expected = [generate_reference(expert, amateur, prompt, 12, 0.1, 1.0) for prompt in PROMPTS]
    assert generate_tokens(expert, amateur, PROMPTS, 12) == expected
