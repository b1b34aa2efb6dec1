"""Errors that the user can fix. Their messages are shown verbatim, without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class CounterpointError(Exception):
    """The base class of this package's errors."""


class StartupError(CounterpointError):
    """The server, a command or an `LLM` cannot start as configured."""


class RequestError(CounterpointError, ValueError):
    """A request is invalid. `param` is the name of the invalid field."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class BodyTooLargeError(RequestError):
    """A request body exceeds the size limit."""


class InputError(CounterpointError):
    """A file or prompt passed to a command is missing, unusable or malformed."""


class QueueFullError(CounterpointError):
    """The request queue is at capacity."""


class RequestTimeoutError(CounterpointError):
    """A request exceeded the queue timeout or the shutdown deadline. It can be sent again."""


class EngineError(CounterpointError):
    """The engine failed while it was generating for a request."""


class EngineUnavailableError(CounterpointError):
    """The engine accepts no requests, because it is closed, has stopped or is stuck."""


@contextmanager
def translate_load_errors(name: str) -> Iterator[None]:
    """Convert an exception from loading the model `name` to a one-line `StartupError`."""
    try:
        yield
    except CounterpointError:
        raise
    except Exception as error:
        raise StartupError(_format_load_error(name, error)) from error


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` from writing to `path` to a one-line `CounterpointError`."""
    try:
        yield
    except OSError as error:
        raise CounterpointError(f"Cannot write to {path}: {error.strerror or error}.") from error


def _format_load_error(name: str, error: Exception) -> str:
    from huggingface_hub import errors as hub  # slow to import, and unused by `--help`

    # transformers wraps huggingface_hub's errors in a plain OSError.
    match error.__cause__ or error:
        case hub.GatedRepoError():
            return f"{name} is gated: accept its terms on huggingface.co and set HF_TOKEN."
        case hub.RepositoryNotFoundError() | hub.HFValidationError():
            return (
                f"{name} is neither a directory nor a model on huggingface.co: "
                "check the spelling, or set HF_TOKEN if it is private."
            )
        case hub.LocalEntryNotFoundError():
            return (
                f"{name} is neither a directory nor in the cache, and it could not be downloaded "
                "from huggingface.co."
            )
        case MemoryError():
            return f"There is not enough memory to load {name}."
    reason = _format_message(error)
    if error.__cause__:
        cause = _format_message(error.__cause__)
        if cause not in reason:
            reason += f" ({cause})"
    return f"Cannot load {name}: {reason}"


def _format_message(error: BaseException) -> str:
    """Return the message of `error` on one line, or its type name if the message is empty."""
    return " ".join(str(error).split()) or type(error).__name__
