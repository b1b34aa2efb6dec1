"""Sample tokenizers and edge-case text."""

from functools import cache

from transformers import AutoTokenizer, LlamaTokenizer

GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

EDGE_CASE_TEXT = "a naïve 麻雀の誕生日 🎉🎉\n\n  tabs\tand\u2028lines \ufffd end"

LLAMA_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'system' %}{{ raise_exception('System messages are not supported') }}"
    "{% endif %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %} assistant:"
)


def create_llama_tokenizer(**overrides):
    """Build a tiny Llama tokenizer, with ▁ for spaces, a prefix space and byte fallback."""
    merges = [("▁", "a"), ("▁", "t"), ("h", "e"), ("▁t", "he"), ("n", "d"), ("▁a", "nd")]
    tokens = [
        *["<unk>", "<s>", "</s>"],
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *"▁abcdefghijklmnopqrstuvwxyz",
        *(left + right for left, right in merges),
    ]
    vocab = {token: token_id for token_id, token in enumerate(tokens)}
    defaults = {"add_bos_token": True, "chat_template": LLAMA_TEMPLATE}
    return LlamaTokenizer(vocab=vocab, merges=merges, **defaults | overrides)


@cache
def get_hf_tokenizer(family):
    """Return transformers' tokenizer, the test oracle. It is shared, so do not mutate it."""
    return (
        create_llama_tokenizer()
        if family == "sentencepiece"
        else AutoTokenizer.from_pretrained(family)
    )
