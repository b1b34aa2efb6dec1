"""Three tiny models with a long context."""

from tests.tiny import create_tiny_model


def create_long_context_models(tokenizer, max_model_len=1024):
    settings = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    return {
        name: create_tiny_model("llama", seed, max_position_embeddings=max_model_len, **settings)
        for seed, name in enumerate(["expert", "amateur", "tuned"])
    }
