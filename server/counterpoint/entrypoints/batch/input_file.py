"""Reads a batch's requests: one `{custom_id, method, url, body}` object per line."""

import hashlib
import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from counterpoint.errors import CounterpointError, InputError, RequestError
from counterpoint.records import check_utf8_text, parse_json, read_raw_lines

_EXAMPLE = '{"custom_id": "1", "method": "POST", "url": "/v1/completions", "body": {...}}'


@dataclass
class BatchRequest:
    """One non-blank line. If `error` is set, the line is invalid and has no `url` or `body`."""

    index: int  # among the non-blank lines
    line_number: int
    custom_id: str | None = None
    url: str = ""
    body: Any = None
    error: RequestError | None = None


class BatchInput:
    """A copy of the input file in a temporary database on disk.

    `digest` is needed before the first request runs, so the lines are read twice. Reading the copy
    allows the input to be a pipe, or to be edited during the run. The database also stores the
    `custom_id`s, so that finding duplicates takes constant memory.
    """

    def __init__(self, path: Path, database: sqlite3.Connection) -> None:
        self._path = path
        self._database = database
        database.execute("CREATE TABLE lines (line_number INTEGER PRIMARY KEY, content BLOB)")
        database.execute("CREATE TABLE custom_ids (custom_id TEXT PRIMARY KEY, line_number)")
        self.num_requests = 0
        hasher = hashlib.sha256()
        for line_number, line in enumerate(read_raw_lines(path), start=1):
            content = line.strip().encode(errors="surrogateescape")
            if content:
                database.execute("INSERT INTO lines VALUES (?, ?)", (line_number, content))
                hasher.update(content + b"\n")
                self.num_requests += 1
        self.digest = hasher.hexdigest()  # independent of BOMs, line endings and blank lines

    def read_requests(self) -> Iterator[BatchRequest]:
        rows = self._database.execute("SELECT line_number, content FROM lines ORDER BY line_number")
        for index, (line_number, content) in enumerate(rows):
            request = BatchRequest(index, line_number)
            try:
                fields = self._parse_line(content.decode(errors="surrogateescape"), line_number)
                request.custom_id = _get_custom_id(fields)
                self._register_custom_id(request.custom_id, line_number)
                request.url, request.body = _get_url_and_body(fields)
            except RequestError as error:
                request.error = error
            yield request

    def _parse_line(self, line: str, line_number: int) -> dict[str, Any]:
        try:
            check_utf8_text(line, self._path, line_number)
            fields = parse_json(line, self._path, line_number, "one JSON object on each line")
        except InputError as error:
            raise RequestError(str(error), code="invalid_json_line") from error
        if not isinstance(fields, dict):
            message = f"Each line should be one JSON object, such as {_EXAMPLE}."
            raise RequestError(message, code="invalid_json_line")
        return fields

    def _register_custom_id(self, custom_id: str, line_number: int) -> None:
        key = json.dumps(custom_id)  # SQLite cannot store an unpaired surrogate
        try:
            self._database.execute("INSERT INTO custom_ids VALUES (?, ?)", (key, line_number))
        except sqlite3.IntegrityError:
            query = "SELECT line_number FROM custom_ids WHERE custom_id = ?"
            [first_line_number] = self._database.execute(query, (key,)).fetchone()
            message = f"custom_id should be unique, but line {first_line_number} has the same one."
            raise RequestError(message, "custom_id", "duplicate_custom_id") from None


@contextmanager
def open_batch_input(path: Path) -> Iterator[BatchInput]:
    try:
        # An empty file name selects a temporary file, which does not outlive even a killed process.
        with closing(sqlite3.connect("")) as database:
            yield BatchInput(path, database)
    except sqlite3.OperationalError as error:
        raise CounterpointError(
            f"Cannot write a temporary copy of {path} ({error}); set TMPDIR to a writable "
            "directory with enough free space."
        ) from error


def _get_custom_id(fields: dict[str, Any]) -> str:
    custom_id = fields.get("custom_id")
    if not (isinstance(custom_id, str) and custom_id):
        message = f"custom_id should be a non-empty string, as in {_EXAMPLE}."
        raise RequestError(message, "custom_id", "invalid_custom_id")
    return custom_id


def _get_url_and_body(fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    url, body = fields.get("url"), fields.get("body")
    if fields.get("method") not in ("POST", None):
        raise RequestError('method should be "POST".', "method", "invalid_method")
    if not isinstance(url, str):
        raise RequestError(f"url should be a string, as in {_EXAMPLE}.", "url", "invalid_url")
    if not isinstance(body, dict):
        raise RequestError(f"body should be an object, as in {_EXAMPLE}.", "body", "invalid_body")
    if body.get("stream") is True:
        message = "stream is not supported in a batch; remove it from the body."
        raise RequestError(message, "stream", "unsupported_parameter")
    return url, body
