"""Maps token ids to their bytes."""

import re
from collections.abc import Iterable

import tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

_BYTE_FALLBACK_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# The alphabet of byte-level BPE.
_BYTE_TO_CHAR: dict[int, str] = bytes_to_unicode()  # type: ignore[no-untyped-call]
_CHAR_TO_BYTE = {char: byte for byte, char in _BYTE_TO_CHAR.items()}


class Vocabulary:
    """A table of token bytes, for decoding without neighbouring tokens or tokenizer calls."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        token_ids = backend.get_vocab().values()
        vocab_size = max(token_ids) + 1
        added_tokens = backend.get_added_tokens_decoder()
        self.unused_ids = frozenset(range(vocab_size)).difference(token_ids)
        self.special_ids = frozenset(
            token_id for token_id, token in added_tokens.items() if token.special
        )

        # Decode each token after a prefix, because decoders strip the leading space of a text.
        prefix_ids = backend.encode("a", add_special_tokens=False).ids
        prefix_length = len(backend.decode(prefix_ids))
        sequences = [[*prefix_ids, token_id] for token_id in range(vocab_size)]
        texts = backend.decode_batch(sequences, skip_special_tokens=False)
        self._token_bytes = [
            _get_token_bytes(text[prefix_length:], backend.id_to_token(token_id))
            for token_id, text in enumerate(texts)
        ]
        self._max_token_length = max(map(len, self._token_bytes))

    def __len__(self) -> int:
        return len(self._token_bytes)

    def __getitem__(self, token_id: int) -> bytes:
        return self._token_bytes[token_id]

    def get_token_text(self, token_id: int) -> str:
        """Return the token's text, or OpenAI's `bytes:` notation if it is not valid UTF-8."""
        token_bytes = self._token_bytes[token_id]
        try:
            return token_bytes.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes)

    def count_bytes(self, token_ids: Iterable[int]) -> int:
        return sum(len(self._token_bytes[token_id]) for token_id in token_ids)

    def estimate_min_tokens(self, text: str) -> int:
        """Return a lower bound on the token count of `text`, without tokenizing it."""
        return len(text) // self._max_token_length


def _get_token_bytes(decoded_text: str, token: str | None) -> bytes:
    """Return a token's bytes. If decoding replaced invalid UTF-8, recover them from `token`."""
    if token and "\N{REPLACEMENT CHARACTER}" in decoded_text:
        if fallback_match := _BYTE_FALLBACK_TOKEN.fullmatch(token):
            return bytes.fromhex(fallback_match[1])
        if all(char in _CHAR_TO_BYTE for char in token):
            return bytes(_CHAR_TO_BYTE[char] for char in token)
    return decoded_text.encode()
