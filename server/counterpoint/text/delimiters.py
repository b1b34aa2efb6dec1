"""Escapes a template's plain-text delimiters, such as `</tool_response>`, in client text.

A delimiter that is not an added token has the same ids in template text and in client text, so
escaping must change the text itself.
"""

import re
from collections.abc import Collection
from typing import Any

from counterpoint.text.json_values import map_strings

# Matches, for example, <tool_response>, </tools>, <|user|> and [/INST].
_DELIMITER = re.compile(r"</?[\w|\N{FULLWIDTH VERTICAL LINE}-]+>|\[/?[A-Z_]{2,}\]")
_CHARACTER_REFERENCES = {"<": "&lt;", "[": "&#91;"}


def find_delimiters(source: str) -> frozenset[str]:
    return frozenset(_DELIMITER.findall(source))


def escape_delimiters(value: Any, delimiters: Collection[str]) -> Any:
    """XML-escape the first character of each delimiter in the strings of the JSON `value`."""

    def escape_text(text: str) -> str:
        for delimiter in delimiters:
            text = text.replace(delimiter, _CHARACTER_REFERENCES[delimiter[0]] + delimiter[1:])
        return text

    return map_strings(value, escape_text)
