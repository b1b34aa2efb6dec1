"""Runs the `counterpoint` command in a subprocess."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager

COMMAND = [sys.executable, "-m", "counterpoint"]


@contextmanager
def start_server_process(*flags):
    """Yield the process and URL of a server once it listens, before it has loaded its models."""
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("COUNTERPOINT_")
    }
    with subprocess.Popen(
        [*COMMAND, "serve", "--port", "0", *flags],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=environment,
    ) as process:
        try:
            yield process, re.search(r"http://\S+", read_until(process, "Starting on"))[0]
        finally:
            process.kill()


def read_until(process, expected_text):
    """Return the output up to and including the first line that contains `expected_text`."""
    output = ""
    for line in process.stdout:
        output += line
        if expected_text in line:
            return output
    raise AssertionError(f"The server exited without printing {expected_text!r}:\n{output}")
