"""The `counterpoint` command. A subcommand imports torch only after it has parsed its flags."""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version

from counterpoint.errors import CounterpointError

# Each subcommand is a module of this package that defines `run_command(arguments)`.
COMMANDS = {
    "serve": "serve an expert and an amateur over an OpenAI-compatible HTTP API",
    "generate": "stream one completion",
    "compare": "show the expert's text beside the contrastive one",
    "run-batch": "run a file of requests in OpenAI's batch format",
    "eval": "measure whether contrast helps your models on your prompts",
    "train": "train an amateur for an expert on your own text",
}
_SIGNAL_EXIT_STATUS_BASE = 128  # shells report a process that a signal killed as 128 + its number


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a subcommand, and return the exit status."""
    parser = argparse.ArgumentParser(
        "counterpoint", description="An inference server for contrastive decoding."
    )
    parser.add_argument("--version", action="version", version=version("counterpoint"))
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparsers.add_parser(name, help=summary, add_help=False)
    namespace, command_arguments = parser.parse_known_args(arguments)
    module_name = namespace.command.replace("-", "_")
    try:
        importlib.import_module(f"{__package__}.{module_name}").run_command(command_arguments)
    except CounterpointError as error:
        print(f"counterpoint: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _SIGNAL_EXIT_STATUS_BASE + signal.SIGINT
    except BrokenPipeError:  # the reader, such as `head`, closed the pipe
        # The interpreter flushes stdout at exit, which would raise the error again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _SIGNAL_EXIT_STATUS_BASE + signal.SIGPIPE
    return 0
