"""Atomic replacement of a file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def get_temporary_path(path: Path) -> Path:
    """Return the file that an interrupted `open_atomic(path)` may leave behind."""
    return path.with_suffix(".partial")


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` when the block exits without an exception."""
    temporary_path = get_temporary_path(path)
    with temporary_path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())  # without it, a power failure can leave `path` truncated
    temporary_path.replace(path)
