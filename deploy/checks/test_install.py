"""Installs the package outside the checkout on the latest Python, and runs `counterpoint serve`."""

import os

import httpx
import pytest
from uv import find_uv_bin

from deploy.checks.process_helpers import (
    REPOSITORY_ROOT,
    get_free_port,
    run_command,
    run_process,
    wait_until,
)

LATEST_PYTHON = "3.15"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_returns_a_completion(source, models, tmp_path):
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("PYTHON")
    }
    options = {"cwd": tmp_path, "env": environment | {"PYENV_VERSION": LATEST_PYTHON}}
    uv = find_uv_bin()
    run_command(uv, "venv", "--python", LATEST_PYTHON, "venv", **options)
    if source == "wheel":
        run_command(
            uv, "build", "--python", "venv", "--out-dir", "dist", REPOSITORY_ROOT, **options
        )
        [requirement] = tmp_path.glob("dist/*.whl")
    else:
        commit = run_command("git", "rev-parse", "HEAD").strip()
        requirement = f"git+{REPOSITORY_ROOT.as_uri()}@{commit}"
    run_command(uv, "pip", "install", "--python", "venv", requirement, **options)

    port = get_free_port()
    url = f"http://127.0.0.1:{port}"
    flags = [f"--{role}={directory}" for role, directory in models.items()]
    executable = tmp_path / "venv" / "bin" / "counterpoint"
    with run_process(executable, "serve", f"--port={port}", *flags, **options) as server:
        wait_until(lambda: server.poll() is not None or httpx.get(f"{url}/ready").is_success)
        assert server.poll() is None
        assert httpx.get(url).is_success  # the playground's files are in the package
        body = {"prompt": "a", "max_tokens": 8, "ignore_eos": True}
        response = httpx.post(f"{url}/v1/completions", json=body, timeout=60)
        assert response.json()["usage"]["completion_tokens"] == 8
        server.terminate()
        assert server.wait(60) == 0
