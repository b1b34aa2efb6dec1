"""Prompt lookup: drafts the tokens that followed the previous occurrence of a sequence's suffix."""

from collections.abc import Sequence

MAX_MATCH_LENGTH = 8


class NgramProposer:
    """Stores one sequence's token ids as the characters of a string, for `str.rfind`."""

    def __init__(self) -> None:
        self._text = ""

    def propose_tokens(
        self, token_ids: Sequence[int], draft_token_ids: Sequence[int], count: int
    ) -> tuple[int, list[int]]:
        """Match the longest suffix of `token_ids + draft_token_ids` that also occurs earlier.

        Return its length, and the `count` tokens that follow the earlier occurrence.
        """
        self._text += "".join(map(chr, token_ids[len(self._text) :]))
        text = self._text + "".join(map(chr, draft_token_ids))
        match_length, match_end = 0, len(text) - 1
        while match_length < MAX_MATCH_LENGTH:
            # A longer match cannot end after a shorter one, so the search continues from there.
            start = text.rfind(text[-match_length - 1 :], 0, match_end)
            if start < 0:
                break
            match_length += 1
            match_end = start + match_length
        continuation = text[match_end:][:count] if match_length else ""
        # A continuation that reaches the end of the text is assumed to repeat.
        return match_length, list(map(ord, (continuation * count)[:count]))
