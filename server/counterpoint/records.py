"""Reads the commands' input files. Each error names the file and the line or item."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any

from counterpoint.errors import InputError

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv")

# The start of an object, of a possibly nested array of objects or strings, or of an array of token
# id arrays. Single quotes match too, so that a Python repr is rejected as invalid JSON instead of
# being read as plain text.
_JSON_START = re.compile(r"""(\{|(\[\s*)+\{?)\s*["']|\[\s*\[\s*\d+\s*,""")
_JSON_START_MAX_LINES = 4  # indented JSON has "[", "[", "{" and the first key on separate lines
# Detects JSON Lines that follow a title, a comment or a Markdown fence. The file is then parsed as
# JSON, so that its first line is reported as invalid.
_RECORD_START = re.compile(r'\{\s*"(prompt|text|messages)"\s*:')
# NUL, and the surrogates to which "surrogateescape" decodes invalid bytes.
_NOT_UTF8_TEXT = re.compile("[\0\udc80-\udcff]")


@dataclass(frozen=True)
class Record:
    """One line or JSON array item of an input file. The keys of `fields` are lowercase."""

    location: str  # the file, and the line or item number
    fields: dict[str, Any]

    def create_error(self, message: str) -> InputError:
        return InputError(f"{self.location}: {message}")

    def get_string(self, name: str) -> str:
        value = self.fields.get(name)
        if not isinstance(value, str):
            raise self.create_error(f'expected a string in "{name}", as in {{"{name}": "..."}}.')
        return value

    def get_messages(self) -> list[dict[str, str]]:
        messages = self.fields["messages"]
        if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
            raise self.create_error(
                'expected "messages" to be [{"role": "...", "content": "..."}, ...].'
            )
        return messages


class InputFile:
    """A file of plain text, JSON Lines or one JSON array. It is read once, so it may be a pipe."""

    def __init__(self, path: Path) -> None:
        self._path = path
        # Editors and browsers append ".txt" to extensions that they do not know.
        suffix = Path(path.name.lower().removesuffix(".txt")).suffix
        if suffix in TABLE_SUFFIXES:
            raise InputError(f"{path} is a table; save its text as plain text or as JSON Lines.")
        lookahead, self._lines = tee(_read_lines(path))
        non_blank_lines = filter(None, map(str.strip, lookahead))
        first_lines = list(islice(non_blank_lines, _JSON_START_MAX_LINES))
        file_start = "".join(first_lines)
        self.is_json = bool(
            suffix in JSON_SUFFIXES
            or _JSON_START.match(file_start)
            or any(map(_RECORD_START.match, first_lines))
        )
        self._is_json_array = self.is_json and file_start.startswith("[")

    def read_text(self) -> Iterator[str]:
        """Yield consecutive substrings of the text, with LF between lines and none at the end."""
        return chain(islice(self._lines, 1), (f"\n{line}" for line in self._lines))

    def read_records(self, default_field: str) -> Iterator[Record]:
        """Yield a record for each non-blank line or array item.

        A line of plain text, or a string in an array, becomes the value of `default_field`.
        """
        if self._is_json_array:
            items = parse_json("\n".join(self._lines), self._path, 1, "a JSON array")
            for item_number, item in enumerate(items, start=1):
                fields = {default_field: item} if isinstance(item, str) else item
                yield _create_record(f"{self._path}, item {item_number}", fields)
            return
        for line_number, line in enumerate(self._lines, start=1):
            if line := line.rstrip():  # trailing whitespace would change the last token
                fields = {default_field: line}
                if self.is_json:
                    fields = parse_json(
                        line, self._path, line_number, "one JSON object on each line"
                    )
                yield _create_record(f"{self._path}, line {line_number}", fields)


def parse_json(text: str, path: Path, first_line_number: int, expected_format: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {first_line_number + error.lineno - 1}: expected "
            f"{expected_format} ({error.msg}: column {error.colno})."
        ) from error
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path}, line {first_line_number}: the JSON is nested too deeply, or a "
            "number has too many digits."
        ) from error


def read_raw_lines(path: Path) -> Iterator[str]:
    """Yield each line without its line ending or byte-order mark.

    Bytes that are not valid UTF-8 become surrogates, which `check_utf8_text` rejects.
    """
    try:
        with path.open(encoding="utf-8", errors="surrogateescape") as file:
            for line in file:
                yield line.removeprefix("\ufeff").removesuffix("\n")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def check_utf8_text(line: str, path: Path, line_number: int) -> None:
    if _NOT_UTF8_TEXT.search(line):
        raise InputError(
            f"{path}, line {line_number}: found a NUL or a byte that is not valid UTF-8; save the "
            "file as UTF-8 text."
        )


def _read_lines(path: Path) -> Iterator[str]:
    for line_number, line in enumerate(read_raw_lines(path), start=1):
        check_utf8_text(line, path, line_number)
        yield line


def _create_record(location: str, value: Any) -> Record:
    if not isinstance(value, dict):
        raise InputError(f"{location}: expected a JSON object, not {type(value).__name__}.")
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{location}: a string contains an unpaired surrogate.") from error
    except RecursionError as error:
        raise InputError(f"{location}: the JSON is nested too deeply.") from error
    fields = {name.strip().lower(): item for name, item in value.items() if item is not None}
    return Record(location, fields)


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and all(
        isinstance(value.get(name), str) for name in ("role", "content")
    )
