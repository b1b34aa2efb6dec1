"""Sanitizes text from a model or a server before it is printed to a terminal."""

import re

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline


def replace_control_characters(text: str) -> str:
    """Replace each control character with U+FFFD, which disables terminal escape sequences.

    The length is unchanged, so offsets into `text` remain valid.
    """
    return _CONTROL_CHARACTER.sub("\N{REPLACEMENT CHARACTER}", text)
