"""The limit on open files, which bounds the number of connections."""

import errno
import logging
import math
import os
import resource
import time

logger = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 60


def raise_open_file_limit() -> None:
    """Raise the soft limit, often 1024, to the hard limit."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS reports an infinite hard limit, but rejects an infinite soft limit.
    new_limit = 2**16 if hard_limit == resource.RLIM_INFINITY else hard_limit
    try:
        if new_limit > soft_limit != resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))
    except (OSError, ValueError) as error:
        logger.warning("Cannot raise the open-file limit from %d: %s.", soft_limit, error)


class OpenFileMonitor:
    """Polls for file descriptor exhaustion, because uvloop does not report a failed `accept`."""

    def __init__(self) -> None:
        self._next_log_time = -math.inf

    def log_if_exhausted(self) -> None:
        try:
            os.close(os.open(os.devnull, os.O_RDONLY))
        except OSError as error:
            now = time.monotonic()
            if error.errno in (errno.EMFILE, errno.ENFILE) and now >= self._next_log_time:
                self._next_log_time = now + LOG_INTERVAL_SECONDS
                logger.error(
                    "Cannot accept connections: %s (the open-file limit is %d); raise the hard "
                    "limit, as with `ulimit -Hn`.",
                    error.strerror,
                    resource.getrlimit(resource.RLIMIT_NOFILE)[0],
                )
