"""Tokenizes a document of any length in bounded memory.

The tokenizer allocates over 100 bytes per input character, so a long document is encoded in
chunks. The token ids must equal those from encoding the whole document at once, because a training
run resumes only if their hash is unchanged.
"""

import re
from collections.abc import Iterable, Iterator

from counterpoint.text.tokenizer import Tokenizer

CHUNK_CHARACTERS = 16_384
# The context that is encoded on each side of a split. It is longer than any added token.
CONTEXT_CHARACTERS = 128

# Splits are tried only at the end of a word. Among consecutive letters, digits or whitespace, token
# boundaries can depend on the first of them, which may be more than `CONTEXT_CHARACTERS` earlier.
_WORD_END = re.compile(r"(?<=\w)\W")


class ChunkedEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # The special tokens, such as BOS, that the post-processor adds around a document.
        encoding = tokenizer.backend.encode("a")
        text_indices = [i for i, id in enumerate(encoding.sequence_ids) if id is not None]
        self._prefix_ids: list[int] = encoding.ids[: text_indices[0]]
        self._suffix_ids: list[int] = encoding.ids[text_indices[-1] + 1 :]

    def encode(self, substrings: Iterable[str], *, add_special_tokens: bool) -> Iterator[list[int]]:
        """Yield, in consecutive lists, the token ids of the concatenation of `substrings`."""
        if add_special_tokens:
            yield self._prefix_ids
        buffer = ""
        start = 0  # buffer[:start] is already encoded, and is kept as left context
        search_start = CHUNK_CHARACTERS
        for substring in substrings:
            buffer += substring
            search_end = len(buffer) - CONTEXT_CHARACTERS
            while (end := self._find_split(buffer, search_start, search_end)) is not None:
                yield self._encode_range(buffer, start, end)
                start, search_start = end, end + CHUNK_CHARACTERS
            search_start = max(search_start, search_end)
            if (offset := start - CONTEXT_CHARACTERS) > 0:
                buffer, start, search_start = buffer[offset:], start - offset, search_start - offset
        yield self._encode_range(buffer, start, len(buffer))
        if add_special_tokens:
            yield self._suffix_ids

    def _find_split(self, text: str, search_start: int, search_end: int) -> int | None:
        """Return the first word end at which the following text changes no preceding token."""
        for match in _WORD_END.finditer(text, search_start, search_end):
            index = match.start()
            context_ids = self._encode_with_left_context(text, index, index)
            token_ids = self._encode_with_left_context(text, index, index + CONTEXT_CHARACTERS)
            if token_ids[: len(context_ids)] == context_ids:
                return index
        return None

    def _encode_range(self, text: str, start: int, end: int) -> list[int]:
        """Encode `text[start:end]`. The left context absorbs SentencePiece's prefix space."""
        num_context_tokens = len(self._encode_with_left_context(text, start, start)) if start else 0
        return self._encode_with_left_context(text, start, end)[num_context_tokens:]

    def _encode_with_left_context(self, text: str, start: int, end: int) -> list[int]:
        context_start = max(start - CONTEXT_CHARACTERS, 0)
        return self._tokenizer.encode(text[context_start:end], add_special_tokens=False)
