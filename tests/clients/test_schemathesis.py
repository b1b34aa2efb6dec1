"""Requests generated from the OpenAPI document, valid and invalid, against a tiny model."""

import subprocess
import sys
from pathlib import Path

from tests.api.harness import run_server, save_model
from tests.text.samples import create_llama_tokenizer

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance"


def test_no_request_gets_a_5xx_or_a_response_that_violates_the_schema(tmp_path):
    save_model(tmp_path / "model", create_llama_tokenizer(), "llama", seed=0)
    model_flags = "--expert", tmp_path / "model", "--amateur", tmp_path / "model"
    with run_server(*model_flags, "--kv-cache-tokens", 4096) as server:
        command = [Path(sys.executable).with_name("schemathesis"), "run"]
        command += [f"{server.url}/openapi.json", f"--checks={CHECKS},response_schema_conformance"]
        command += ["--phases=examples,coverage,fuzzing", "--max-examples=50", "--seed=0"]
        subprocess.run(command, cwd=tmp_path, check=True, timeout=600)
        server.wait_until_idle()
