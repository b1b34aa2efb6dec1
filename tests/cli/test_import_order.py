"""The engine process starts before the server imports torch, so that their imports overlap."""

import subprocess
import sys

import pytest

PROGRAM = """
import os, sys
from counterpoint.entrypoints.cli.main import main

def print_imports_and_exit(event, arguments):
    if event == "subprocess.Popen" and "counterpoint.engine" in str(arguments[1]):
        print({"torch", "transformers"} & sys.modules.keys(), flush=True)
        os._exit(0)

sys.addaudithook(print_imports_and_exit)
main(sys.argv[1:])
"""


@pytest.mark.parametrize(
    "arguments",
    [
        ["serve", "--port", "0"],
        ["serve", "--port", "0", "--log-format", "json"],
        ["generate", "a"],
        ["run-batch", "-i", "input.jsonl", "-o", "output.jsonl"],
    ],
)
def test_the_engine_process_starts_before_torch_is_imported(arguments, tmp_path):
    (tmp_path / "input.jsonl").write_text("{}")
    command = [sys.executable, "-c", PROGRAM, *arguments, "--engine-process"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()[-1] == "set()"
