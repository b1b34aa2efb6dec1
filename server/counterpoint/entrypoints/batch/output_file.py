"""Appends a batch's results: one `{id, custom_id, response, error}` object per line.

The file is the only state needed to resume a run. Each `id` contains `run_digest`, a hash of the
input and the model flags that identifies the run, and the index of the finished request.
"""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from counterpoint.errors import InputError


class BatchOutput:
    """The open output file, and the indices of the requests that already have a result in it."""

    def __init__(self, path: Path, file: BinaryIO, run_digest: str, num_requests: int) -> None:
        self._path = path
        self._file = file
        self._id_prefix = f"batch_req_{run_digest}_"
        self._has_result = bytearray(num_requests)  # by request index
        self.num_results = 0
        self.num_errors = 0
        self._load_results()

    def has_result(self, index: int) -> bool:
        return bool(self._has_result[index])

    def append_result(
        self,
        index: int,
        custom_id: str | None,
        response: dict[str, Any] | None,
        error: dict[str, Any] | None,
    ) -> None:
        result = {
            "id": f"{self._id_prefix}{index}",  # first, because `_is_truncated_result` matches it
            "custom_id": custom_id,
            "response": response,
            "error": error,
        }
        self._file.write(json.dumps(result).encode() + b"\n")
        self._file.flush()  # so that the result survives SIGKILL
        self._count_result(index, is_error=error is not None)

    def _count_result(self, index: int, is_error: bool) -> None:
        self._has_result[index] = True
        self.num_results += 1
        self.num_errors += is_error

    def _load_results(self) -> None:
        """Count the existing results. Modify the file only after all its lines are verified."""
        self._file.seek(0)
        line = b"\n"
        for line_number, line in enumerate(self._file, start=1):
            if line.isspace() or self._load_result(line):
                continue
            if not self._is_truncated_result(line):
                raise InputError(
                    f"{self._path}, line {line_number}, is not a result of this input file with "
                    "these model flags. Choose another --output-file, or delete this one."
                )
            self._file.truncate(self._file.tell() - len(line))
            return
        if not line.endswith(b"\n"):
            self._file.write(b"\n")

    def _load_result(self, line: bytes) -> bool:
        """Count `line` and return True if it is a result of this run."""
        try:
            result = json.loads(line)
            if not result["id"].startswith(self._id_prefix):
                return False
            index = int(result["id"].removeprefix(self._id_prefix))
            self._count_result(index, is_error=result["error"] is not None)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return False
        return True

    def _is_truncated_result(self, line: bytes) -> bool:
        """Return whether `line` can be the last line of this run, interrupted during its write."""
        result_prefix = f'{{"id": "{self._id_prefix}'.encode()
        return not line.endswith(b"\n") and result_prefix.startswith(line[: len(result_prefix)])


@contextmanager
def open_batch_output(path: Path, run_digest: str, num_requests: int) -> Iterator[BatchOutput]:
    """Create or resume `path`, and hold an exclusive lock on it."""
    if path.exists() and not path.is_file():
        raise InputError(f"--output-file ({path}) should be a regular file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # released when the process exits
        except BlockingIOError:
            raise InputError(f"Another run-batch process is writing to {path}.") from None
        yield BatchOutput(path, file, run_digest, num_requests)
        file.flush()
        os.fsync(file.fileno())
