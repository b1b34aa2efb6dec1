"""Runs the CPU image's commands without Docker, in an empty directory, as a non-root user."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import pytest

from deploy.checks.process_helpers import (
    REPOSITORY_ROOT,
    get_free_port,
    run_command,
    run_process,
    wait_until,
)

# If the test runs as root, its subprocesses run with the uid of the Dockerfile's user.
USER_OPTIONS = {"user": 10001, "group": 10001, "extra_groups": []} if os.getuid() == 0 else {}
PYTHON = Path(sys.executable).resolve()  # must be readable by the user in USER_OPTIONS


@pytest.fixture
def image_root():
    """The image's simulated `/`. It is outside `tmp_path`, which only its owner can access."""
    with tempfile.TemporaryDirectory() as directory:
        for name in "src", "opt", "cache", "bin":
            Path(directory, name).mkdir()
        for path in [Path(directory), *Path(directory).iterdir()]:
            os.chown(path, USER_OPTIONS.get("user", -1), -1)
        Path(directory, "bin", "python").symlink_to(PYTHON)
        yield Path(directory)


def parse_stages(image_root):
    """Return the last two Dockerfile stages' instructions, with paths under `image_root`."""
    text = (REPOSITORY_ROOT / "Dockerfile").read_text().replace("\\\n", "")
    text = re.sub(r"(?<=[ =])(?=/(opt|cache)\b)", str(image_root), text)
    return [re.findall(r"^([A-Z]+) (.*)", stage, re.M) for stage in text.split("\nFROM ")[-2:]]


def parse_env_variables(stage):
    words = (word for name, arguments in stage if name == "ENV" for word in shlex.split(arguments))
    return dict(word.split("=", 1) for word in words)


def test_the_image_installs_starts_passes_its_health_check_and_stops(image_root, models):
    build_stage, final_stage = parse_stages(image_root)
    # The build inherits most environment variables, including UV_*, which select the torch wheel.
    host_environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("PYTHON", "HF_", "XDG_"))
    }
    host_environment |= {"HOME": str(image_root), "PATH": f"{image_root / 'bin'}:{os.defpath}"}
    for name, arguments in build_stage:
        if name == "COPY":
            source = REPOSITORY_ROOT / arguments.split()[0]
            copy = shutil.copytree if source.is_dir() else shutil.copy
            copy(source, image_root / "src" / source.name)
        elif name == "RUN":
            run_command(
                "sh",
                "-c",
                arguments,
                cwd=image_root / "src",
                env=host_environment | parse_env_variables(build_stage),
                **USER_OPTIONS,
            )
    shutil.rmtree(image_root / "src")

    port, instructions = get_free_port(), dict(final_stage)
    environment = parse_env_variables(final_stage) | {
        "COUNTERPOINT_PORT": str(port),
        "COUNTERPOINT_API_KEY": "k",
    }
    environment["PATH"] = environment["PATH"].replace("$PATH", os.defpath)
    environment["COUNTERPOINT_HOST"] = "127.0.0.1"
    for role, directory in models.items():
        shutil.copytree(directory, image_root / role)
        environment[f"COUNTERPOINT_{role.upper()}"] = str(image_root / role)
        for path in (image_root / role).iterdir():
            path.chmod(0o644)
    options = {"cwd": image_root / "cache", "env": environment, **USER_OPTIONS}
    start_command = json.loads(instructions["ENTRYPOINT"]) + json.loads(instructions["CMD"])
    health_command = json.loads(instructions["HEALTHCHECK"].partition("CMD")[2])
    url = f"http://127.0.0.1:{port}"

    assert subprocess.run(health_command, capture_output=True, **options).returncode == 1
    with run_process(*start_command, **options) as server:
        wait_until(lambda: server.poll() is not None or httpx.get(f"{url}/ready").is_success)
        run_command(*health_command, **options)
        assert server.uids().real != 0
        assert httpx.get(url).is_success  # the playground's files are in the wheel
        headers = {"Authorization": "Bearer k"}
        response = httpx.post(
            f"{url}/v1/completions", json={"prompt": "a"}, headers=headers, timeout=60
        )
        assert response.json()["usage"]["completion_tokens"]
        server.terminate()
        assert server.wait(60) == 0
    assert list((image_root / "cache").rglob("*.nbc")), "the compiled kernels are not in the volume"
