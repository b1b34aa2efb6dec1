"""The expected output of the playground page, `generate` and `compare`, from the oracle."""

API_KEY = "test-api-key"
EXPERT_ONLY = {"alpha": 0.0, "amateur_weight": 0.0}


def decode_tokens(oracle, ids, keep_special_tokens=False):
    """Decode the tokens as UTF-8. Invalid bytes, which random models emit, become U+FFFD."""
    tokens = oracle.tokenizer.convert_ids_to_tokens(
        ids, skip_special_tokens=not keep_special_tokens
    )
    token_bytes = [
        bytes.fromhex(token[3:5]) if token.startswith("<0x") else token.replace("▁", " ").encode()
        for token in tokens
    ]
    return b"".join(token_bytes).decode(errors="replace")


def find_override_indices(oracle, prompt, output):
    """Return the indices of overrides: tokens of `output` that are not the expert's top-1 token."""
    top_ids = oracle.compute_logprobs(prompt + output)[len(prompt) - 1 : -1].argmax(-1).tolist()
    return [index for index, token_id in enumerate(output) if token_id != top_ids[index]]


def compute_repetition(ids):
    """Return the fraction of 4-grams that repeat an earlier 4-gram."""
    ngrams = list(zip(ids, ids[1:], ids[2:], ids[3:], strict=False))
    return sum(ngram in ngrams[:index] for index, ngram in enumerate(ngrams)) / len(ngrams)
