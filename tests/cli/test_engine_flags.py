"""The flags that configure the engine."""

import pytest

from counterpoint.config import ModelSettings
from counterpoint.entrypoints.cli.request_options import RequestOptions, parse_arguments
from counterpoint.errors import StartupError


def test_generate_forwards_boolean_flags():
    arguments = ["--enforce-eager", "--no-async-scheduling", "--max-num-batched-tokens", "512"]
    _, settings = parse_arguments("generate", arguments, RequestOptions)
    assert (settings.enforce_eager, settings.async_scheduling) == (True, False)
    assert settings.max_num_batched_tokens == 512


@pytest.mark.parametrize("value", ["0", "1.5", "nan"])
def test_gpu_memory_utilization_must_be_a_fraction(value):
    with pytest.raises(StartupError, match=r"^--gpu-memory-utilization"):
        ModelSettings.from_command_line("serve", ["--gpu-memory-utilization", value])


def test_emulate_gpu_is_read_from_the_environment_and_hidden_from_help(monkeypatch, capsys):
    monkeypatch.setenv("COUNTERPOINT_EMULATE_GPU", "1")
    assert ModelSettings.from_command_line("serve", []).emulate_gpu
    with pytest.raises(SystemExit):
        ModelSettings.from_command_line("serve", ["--help"])
    assert "emulate" not in capsys.readouterr().out
