"""A model or setting that cannot be served fails at startup, with a one-line error."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig

from counterpoint.engine.build import load_engine
from counterpoint.engine.config import EngineConfig, ModelSource
from counterpoint.engine.protocol import EXPERT, EngineCoreRequest
from counterpoint.errors import StartupError, translate_load_errors
from tests.engine.engine_helpers import run_to_completion
from tests.tiny import MAX_MODEL_LEN, VOCAB_SIZE, create_tiny_model


@pytest.fixture
def model_directory(tmp_path):
    create_tiny_model("llama").save_pretrained(tmp_path)
    return tmp_path


def load_expert_engine(model_directory, kwargs=(), **settings):
    source = ModelSource(str(model_directory), dict(kwargs), "cpu")
    return load_engine(EngineConfig({EXPERT: source}, VOCAB_SIZE, speculation="off", **settings))


def get_startup_error(model_directory, **settings):
    with pytest.raises(StartupError) as error_info:
        load_expert_engine(model_directory, **settings)
    assert "\n" not in str(error_info.value)
    return str(error_info.value)


def edit_config(model_directory, **changes):
    path = model_directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


class FakeHubHandler(BaseHTTPRequestHandler):
    """Responds as the Hugging Face Hub does for a gated model, and for one that doesn't exist."""

    def do_GET(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET


def test_a_gated_model_and_an_unknown_id_give_different_errors(tmp_path):
    program = (
        "from counterpoint.entrypoints.cli.main import main\n"
        "for name in 'some/gated', 'some/typo':\n"
        "    assert main(['serve', '--port', '0', '--expert', name, '--amateur', 'none']) == 1"
    )
    with HTTPServer(("127.0.0.1", 0), FakeHubHandler) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith("HF_")
        } | {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path),
            "no_proxy": "127.0.0.1",
        }
        result = subprocess.run(
            [sys.executable, "-c", program], env=environment, capture_output=True, text=True
        )
        hub.shutdown()
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr
    gated_error, not_found_error = (
        line for line in result.stderr.splitlines() if line.startswith("counterpoint: ")
    )
    assert "some/gated is gated" in gated_error
    assert "HF_TOKEN" in gated_error
    assert "some/typo is neither a directory nor a model" in not_found_error


@pytest.mark.parametrize("model_type", ["bloom", "mamba", "lfm2", "mixtral", "t5"])
def test_an_unsupported_architecture_is_rejected_before_weights_are_loaded(model_type, tmp_path):
    AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    assert f"its architecture is {model_type}" in get_startup_error(tmp_path)


@pytest.mark.parametrize(
    ("changes", "expected_text"),
    [
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "pre-quantised"),
        ({"is_causal": False}, "not causal"),
        ({"num_hidden_layers": 3}, "no weights for model.layers.2"),
        ({"model_type": "unheard-of"}, "unheard-of"),
    ],
)
def test_an_unsupported_or_incomplete_checkpoint_is_rejected(
    model_directory, changes, expected_text
):
    edit_config(model_directory, **changes)
    assert expected_text in get_startup_error(model_directory)


def test_a_truncated_weights_file_error_includes_the_model_path(model_directory):
    os.truncate(model_directory / "model.safetensors", 5000)
    assert f"Cannot load {model_directory}" in get_startup_error(model_directory)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["model.layers.1.mlp.down_proj.weight", "model.norm.weight"])
def test_a_non_finite_weight_error_includes_the_parameter_name(tmp_path, name, dtype, value):
    model = create_tiny_model("llama").to(dtype)
    model.get_parameter(name).view(-1)[5] = value
    model.save_pretrained(tmp_path)
    message = get_startup_error(tmp_path)
    assert str(tmp_path) in message
    assert f"{name} contains NaN or infinite values" in message


def test_a_loading_error_includes_the_second_line_of_the_original_message(model_directory):
    edit_config(model_directory, num_hidden_layers="two")
    assert "expected int, got str" in get_startup_error(model_directory)


def test_a_loading_error_includes_its_chained_cause():
    with pytest.raises(StartupError) as error_info, translate_load_errors("name"):
        raise OSError("Invalid config.\n  Check it.") from ValueError("line 3,\ncolumn 4")
    assert str(error_info.value) == "Cannot load name: Invalid config. Check it. (line 3, column 4)"


def test_a_weight_shape_error_includes_the_parameter_name(model_directory):
    edit_config(model_directory, intermediate_size=8)
    assert "model.layers.0.mlp.down_proj.weight has shape" in get_startup_error(model_directory)


def test_insufficient_memory_is_reported_before_weights_are_loaded(tmp_path, monkeypatch):
    AutoConfig.for_model("gpt2").save_pretrained(tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=300_000_000))
    message = get_startup_error(tmp_path)
    assert "too little memory" in message
    assert "0.3 GB is free" in message


@pytest.mark.parametrize(
    ("settings", "expected_text"),
    [
        ({"kv_cache_tokens": 10**12}, "--kv-cache-tokens"),
        ({"max_model_len": MAX_MODEL_LEN + 1}, f"context of {MAX_MODEL_LEN} tokens"),
        ({"max_model_len": 100, "kv_cache_tokens": 64}, "64 tokens"),
    ],
)
def test_an_unsatisfiable_size_is_rejected(model_directory, settings, expected_text):
    assert expected_text in get_startup_error(model_directory, **settings)


def test_a_small_kv_cache_lowers_max_model_len_and_logs_it(model_directory, caplog):
    caplog.set_level("INFO", "counterpoint")
    engine = load_expert_engine(model_directory, kv_cache_tokens=48)
    assert engine.limits.max_model_len == 48
    assert f"from {MAX_MODEL_LEN} tokens to 48" in caplog.text
    [result] = run_to_completion(engine, [EngineCoreRequest(0, (5,), 47, ignore_eos=True)])
    assert len(result.token_ids) == 47


def test_every_eos_token_id_of_the_generation_config_is_used(model_directory):
    (model_directory / "generation_config.json").write_text('{"eos_token_id": [7, 9]}')
    assert load_expert_engine(
        model_directory, eos_token_ids=frozenset({3})
    ).limits.eos_token_ids == {3, 7, 9}


def test_weights_outside_the_fp16_range_are_rejected(tmp_path, monkeypatch):
    # Simulate Arm, where weights="fp16" selects torch.float16.
    monkeypatch.setattr("counterpoint.backends.load_config.HALF_PRECISION_DTYPE", torch.float16)
    model = create_tiny_model("llama")
    model.model.layers[1].mlp.down_proj.weight[3, 4] = 1e5
    model.save_pretrained(tmp_path)
    assert "fp16" in get_startup_error(tmp_path, weights="fp16")
