"""Tests for the run cache of `counterpoint eval`, and for the files in its output directory."""

import json
import os
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest

from counterpoint.entrypoints.cli import eval as eval_command
from counterpoint.entrypoints.cli.main import main
from counterpoint.evaluation.runs import MethodRunner, Run, Sample
from tests.tiny import create_tiny_model

FIRST_COMMIT, SECOND_COMMIT = "1" * 40, "2" * 40


@pytest.fixture
def count_runs(tmp_path, monkeypatch):
    """Return a function that runs the command without an engine, and counts its cache misses."""
    monkeypatch.chdir(tmp_path)
    create_tiny_model("gpt2").save_pretrained("expert")
    method_names = []

    async def skip_validation(self, name, fields):
        pass

    async def record_run(self, name, fields):
        method_names.append(name)
        return Run([Sample("generated text", 2)] * len(self.prompts), 1.0)

    monkeypatch.setattr(eval_command, "_open_client", nullcontext)
    monkeypatch.setattr(MethodRunner, "validate_method", skip_validation)
    monkeypatch.setattr(MethodRunner, "run_method", record_run)

    def count_runs(*flags, expected_status=0):
        method_names.clear()
        defaults = "--expert expert --amateur none --methods greedy --encoder none --limit 2"
        assert main(["eval", *defaults.split(), *flags]) == expected_status
        return len(method_names)

    return count_runs


def modify_preserving_metadata(path):
    """Change the last byte but keep the size and mtime, as `cp -p` or an image layer can."""
    stat, content = path.stat(), path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


@pytest.mark.parametrize(
    ("flags", "file_name"),
    [
        (["--expert=parent/model"], "model.safetensors"),
        (["--expert=parent/model"], "generation_config.json"),
        (["--expert=parent", '--expert-kwargs={"subfolder": "model"}'], "model.safetensors"),
        (["--amateur=parent/model"], "model.safetensors"),
        (["--aux=small=parent/model"], "model.safetensors"),
        (["--chat-template=parent/model/template"], "template"),
    ],
)
def test_a_changed_local_file_invalidates_runs(count_runs, flags, file_name):
    shutil.copytree("expert", "parent/model")
    Path("parent/model/template").write_text("{{ messages[0].content }} ")
    assert [count_runs(*flags), count_runs(*flags)] == [1, 0]
    modify_preserving_metadata(Path("parent/model", file_name))
    assert count_runs(*flags) == 1


def test_a_new_mtime_or_output_files_in_the_model_directory_do_not_invalidate_runs(count_runs):
    assert count_runs("--output=expert") == 1
    os.utime("expert/model.safetensors", (0, 0))
    assert count_runs("--output=expert") == 0


@pytest.mark.parametrize(
    ("flags", "branch"),
    [
        (["--expert=org/model"], "main"),
        (["--expert=org/model", '--expert-kwargs={"revision": "dev"}'], "dev"),
        (["--expert=org/model", '--expert-kwargs={"dtype": "float32"}'], "main"),
        (["--amateur=org/model"], "main"),
        (["--aux=small=org/model"], "main"),
    ],
)
def test_a_new_hub_commit_invalidates_runs(count_runs, tmp_path, monkeypatch, flags, branch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub" / "models--org--model"
    (repository / "refs").mkdir(parents=True)
    for commit in FIRST_COMMIT, SECOND_COMMIT:
        shutil.copytree("expert", repository / "snapshots" / commit)

    run_counts = []
    for commit in FIRST_COMMIT, FIRST_COMMIT, SECOND_COMMIT, FIRST_COMMIT:
        (repository / "refs" / branch).write_text(commit)
        run_counts.append(count_runs(*flags))
    assert run_counts == [1, 0, 1, 0]


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b'{"samples": [{"text": "gen',
        b"\xff\0\0",
        b"{}",
        b'{"samples": [], "seconds": 1.0}',
        b'{"samples": [{"text": "a"}, {"text": null}], "seconds": 1.0}',
        b'{"samples": [{"text": "a"}, {"text": "b"}], "seconds": 0}',
    ],
)
def test_a_corrupt_cached_run_is_regenerated(count_runs, content):
    assert count_runs() == 1
    [path] = Path("evaluation/runs").iterdir()
    path.write_bytes(content)
    assert [count_runs(), count_runs()] == [1, 0]


@pytest.mark.parametrize("has_earlier_run", [False, True])
@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("results.json", json.dumps({"results": {"gsm8k": 0.5}}).encode()),
        ("results.json", b"[1, 2]"),
        ("results.json", b"\xff not JSON"),
        ("report.html", b"<!doctype html><h1>Coverage</h1>"),
    ],
)
def test_files_from_other_programs_are_not_overwritten(
    count_runs, capsys, file_name, content, has_earlier_run
):
    path = Path("evaluation", file_name)
    path.parent.mkdir()
    if has_earlier_run:
        count_runs("--seed=1")
    path.write_bytes(content)
    paths_before = set(path.parent.rglob("*"))

    assert count_runs(expected_status=1) == 0
    assert f"{path} was not written by" in capsys.readouterr().err
    assert path.read_bytes() == content
    assert set(path.parent.rglob("*")) == paths_before

    assert count_runs("--overwrite") == 1
    assert path.read_bytes() != content
