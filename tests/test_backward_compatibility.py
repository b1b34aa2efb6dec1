"""The training state, model and evaluation files written by commit 7a2100f remain usable."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import MistralConfig

from counterpoint.entrypoints.cli.main import main

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures" / "7a2100f"
TRAINING_FLAGS = (
    "--cpu --layers 1 --width 16 --heads 2 --steps 60 --check-every 28 --row-tokens 16 "
    "--learning-rate 0.02"
)
EVALUATION_FLAGS = (
    "--expert amateur --amateur amateur --prompts prompts.jsonl --output evaluation "
    "--methods greedy --max-tokens 6 --encoder none --kv-cache-tokens 256 --speculation off"
)


@pytest.fixture(autouse=True)
def copy_fixtures(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "fixtures"))


def test_a_training_state_resumes(monkeypatch, capsys, caplog):
    # The run digest covers the serialized config, whose version and keys change with each
    # transformers release. Serialize the current values under the fixture's version and keys.
    saved_config = json.loads(Path("model-config.json").read_text())

    def serialize_config(config, use_diff=True):
        values = config.to_dict() | {"transformers_version": saved_config["transformers_version"]}
        config_dict = {key: values.get(key, default) for key, default in saved_config.items()}
        return json.dumps(config_dict, indent=2, sort_keys=True) + "\n"

    monkeypatch.setattr(MistralConfig, "to_json_string", serialize_config)

    flags = f"corpus.txt --expert amateur --output interrupted {TRAINING_FLAGS}"
    assert main(["train", *flags.split()]) == 0

    assert "Resuming after step 56." in caplog.messages
    assert "from 291.2 to 6.0, at step 60" in capsys.readouterr().out
    expected_weights = load_file("amateur/model.safetensors")
    torch.testing.assert_close(load_file("interrupted/model.safetensors"), expected_weights)


def test_evaluating_the_saved_amateur_reproduces_the_saved_results():
    results_path = Path("evaluation/results.json")
    expected = json.loads(results_path.read_text())
    [old_run_path] = Path("evaluation/runs").iterdir()

    assert main(["eval", *EVALUATION_FLAGS.split()]) == 0

    actual = json.loads(results_path.read_text())
    for report in actual, expected:
        assert report["results"][0].pop("tokens_per_second") > 0
    actual_perplexity = actual["results"][0]["metrics"].pop("perplexity")
    expected_perplexity = expected["results"][0]["metrics"].pop("perplexity")
    assert actual_perplexity == pytest.approx(expected_perplexity, rel=1e-3)
    assert actual == expected

    [new_run_path] = set(Path("evaluation/runs").iterdir()) - {old_run_path}
    old_run, new_run = (json.loads(path.read_text()) for path in (old_run_path, new_run_path))
    assert new_run.keys() == old_run.keys()
    for old_sample, new_sample in zip(old_run["samples"], new_run["samples"], strict=True):
        assert new_sample == old_sample | {"logprob": pytest.approx(old_sample["logprob"], 1e-3)}
