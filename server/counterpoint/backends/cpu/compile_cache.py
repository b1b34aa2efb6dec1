"""Numba's on-disk cache of compiled kernels, in which any read or write error is a cache miss."""

import hashlib
import logging
import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Self

import numba
from numba.core import caching

logger = logging.getLogger(__name__)


def _get_cache_directory() -> Path:
    """Return a directory named by a hash of all kernel sources.

    Numba itself detects only edits to a kernel's own file.
    """
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    root = Path(os.environ.get("NUMBA_CACHE_DIR") or cache_home / "counterpoint" / "kernels")
    return root / f"{numba.__version__}-{hashlib.sha256(sources).hexdigest()[:16]}"


CACHE_DIRECTORY = _get_cache_directory()


class _Locator(caching.UserProvidedCacheLocator):  # type: ignore[misc]
    """A cache locator that always selects `CACHE_DIRECTORY`, even if it is not writable.

    Numba's fallback directories could hold stale kernels.
    """

    @classmethod
    def from_function(cls, py_func: Any, py_file: str) -> Self:
        return cls(py_func, py_file)

    def get_cache_path(self) -> str:
        return str(CACHE_DIRECTORY)

    def get_source_stamp(self) -> str:
        """Return a stamp without paths or mtimes, so installs of the same sources share kernels."""
        return CACHE_DIRECTORY.name


class _Serializer(caching.CompileResultCacheImpl):  # type: ignore[misc]
    _locator_classes = (_Locator,)


class CompileCache(caching.FunctionCache):  # type: ignore[misc]
    _impl_class = _Serializer

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(signature, target_context)
        except Exception:  # unpickling a corrupt file can raise any type
            self._clear_index()
            return None

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        try:
            self._impl.locator.ensure_cache_path()
        except OSError as error:
            _warn_unwritable(self.cache_path, error.strerror)
            return
        try:
            super().save_overload(signature, compile_result)
        except Exception as error:
            # The index is written before the data, so it may now refer to another overload's data.
            self._clear_index()
            _warn_unwritable(self.cache_path, getattr(error, "strerror", None) or repr(error))

    def _clear_index(self) -> None:
        with suppress(OSError):
            self.flush()


@cache  # one warning for all kernels
def _warn_unwritable(directory: str, reason: str) -> None:
    logger.warning(
        "Cannot write compiled kernels to %s (%s), so the next start will compile them again. "
        "Set NUMBA_CACHE_DIR to a writable directory.",
        directory,
        reason,
    )
