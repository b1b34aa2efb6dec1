"""The size limit on text that is tokenized or detokenized, checked before the tokenizer runs."""

from counterpoint.errors import RequestError

# The limit for models with a short context. Tokenizing 1 MiB takes about 1 s and 240 MB of memory.
MIN_TEXT_LIMIT_BYTES = 2**20
BYTES_PER_CONTEXT_TOKEN = 8  # about twice the average token size of prose and code


def check_text_size(num_bytes: int, max_model_len: int, param: str) -> None:
    max_bytes = max(MIN_TEXT_LIMIT_BYTES, BYTES_PER_CONTEXT_TOKEN * max_model_len)
    if num_bytes > max_bytes:
        raise RequestError(
            f"The text of {param} is over the tokenizer's limit of {max_bytes} bytes; send less.",
            param,
        )
