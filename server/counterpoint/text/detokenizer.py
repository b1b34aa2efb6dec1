"""Incremental detokenization with stop strings."""

import codecs
from collections import deque
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from counterpoint.text.tokenizer import Tokenizer
from counterpoint.text.vocabulary import Vocabulary


class TokenSpan(NamedTuple):
    """A token and its position in the decoded text."""

    token_id: int
    token_bytes: bytes
    offset: int  # the number of characters before the token


class Detokenizer:
    """Call `add_token` for each token, and `pop_text` for the text that is safe to emit.

    A token is buffered while it may contain the start of a stop string, and a byte while its
    UTF-8 character is incomplete. The total text does not depend on when `pop_text` is called.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        stop_strings: Sequence[str] = (),
        min_tokens: int = 0,
        visible_special_ids: frozenset[int] = frozenset(),  # special tokens to keep in the text
    ) -> None:
        self.num_tokens = 0
        self.matched_stop_string = False
        # Whether the text omits a stop string, or a non-special token added with `skip_text`.
        self.has_dropped_text = False
        self._vocabulary = vocabulary
        self._hidden_token_ids = vocabulary.special_ids
        if visible_special_ids:
            self._hidden_token_ids -= visible_special_ids
        # UTF-8 is self-synchronizing, so a byte match always starts at a character boundary.
        self._encoded_stops = [stop.encode() for stop in stop_strings]
        self._min_tokens = min_tokens
        self._buffered_tokens: deque[tuple[int, bytes]] = deque()
        self._buffer = b""  # the concatenated bytes of `_buffered_tokens`
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._num_emitted_chars = 0

    def add_token(self, token_id: int, *, skip_text: bool = False) -> None:
        """Append a token, unless a stop string has already matched.

        A token counts in `num_tokens` but adds no text if `skip_text` is set, or if it is a special
        token that is not in `visible_special_ids`.
        """
        if self.matched_stop_string:
            return
        self.num_tokens += 1
        self.has_dropped_text |= skip_text and token_id not in self._vocabulary.special_ids
        is_hidden = skip_text or token_id in self._hidden_token_ids
        token_bytes = b"" if is_hidden else self._vocabulary[token_id]
        self._buffered_tokens.append((token_id, token_bytes))
        previous_length = len(self._buffer)
        self._buffer += token_bytes
        if self._encoded_stops and self.num_tokens > self._min_tokens:
            # Search only for matches that end in the new token.
            starts = [
                self._buffer.find(stop, max(0, previous_length - len(stop) + 1))
                for stop in self._encoded_stops
            ]
            if match_starts := [start for start in starts if start >= 0]:
                self._truncate_at_stop(min(match_starts))

    def pop_text(self, *, final: bool = False) -> tuple[str, list[TokenSpan]]:
        """Return the new text that later tokens cannot change, and its tokens.

        With `final`, flush the whole buffer.
        """
        num_safe_bytes = len(self._buffer) if final else self._find_partial_stop()
        text, spans = "", []
        while self._buffered_tokens and len(self._buffered_tokens[0][1]) <= num_safe_bytes:
            token_id, token_bytes = self._buffered_tokens.popleft()
            num_safe_bytes -= len(token_bytes)
            spans.append(TokenSpan(token_id, token_bytes, self._num_emitted_chars + len(text)))
            text += self._decoder.decode(token_bytes)
        self._buffer = b"".join([token_bytes for _, token_bytes in self._buffered_tokens])
        if final:
            text += self._decoder.decode(b"", final=True)
        self._num_emitted_chars += len(text)
        return text, spans

    def _find_partial_stop(self) -> int:
        """Return the start of the longest buffer suffix that is a prefix of a stop string.

        Return the buffer's length if there is no such suffix.
        """
        if self._encoded_stops:
            for start in range(len(self._buffer)):
                suffix = self._buffer[start:]
                if any(stop.startswith(suffix) for stop in self._encoded_stops):
                    return start
        return len(self._buffer)

    def _truncate_at_stop(self, stop_start: int) -> None:
        """Keep the first `stop_start` bytes of the buffer, and the tokens that contain them."""
        self.matched_stop_string = True
        self.has_dropped_text = True
        num_excess_bytes = len(self._buffer) - stop_start
        self._buffer = self._buffer[:stop_start]
        while num_excess_bytes > 0:
            token_id, token_bytes = self._buffered_tokens.pop()
            if len(token_bytes) > num_excess_bytes:
                self._buffered_tokens.append((token_id, token_bytes[:-num_excess_bytes]))
            num_excess_bytes -= len(token_bytes)


def compute_token_offsets(
    tokenizer: Tokenizer, token_ids: Sequence[int], text: str
) -> list[TokenSpan]:
    """Return the span in `text` of each of a prompt's `token_ids`."""
    token_bytes = [tokenizer.vocabulary[token_id] for token_id in token_ids]
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    token_texts = list(map(decoder.decode, token_bytes))
    *starts, decoded_length = accumulate(map(len, token_texts), initial=0)
    # The tokenizer may prepend a BOS token or a space, which `text` does not contain.
    prefix_length = max(0, decoded_length - len(text))
    offsets = [max(0, start - prefix_length) for start in starts]
    if not "".join(token_texts).endswith(text):
        # The tokenizer dropped or normalized characters, so use its offset mapping.
        [encoding] = tokenizer.backend.encode_batch([text])  # the batch call releases the GIL
        if encoding.ids == list(token_ids):
            # Some tokenizers omit a token's leading space from its range, and map EOS to (0, 0).
            range_pairs = pairwise([(0, 0), *encoding.offsets])
            starts = [min(previous_end, start) for (_, previous_end), (start, _) in range_pairs]
            offsets = list(accumulate(starts, max))
    return list(map(TokenSpan, token_ids, token_bytes, offsets))
