"""The server works with lm-evaluation-harness and guidellm."""

import json
import subprocess
import sys
from pathlib import Path

import lm_eval
import pytest
from lm_eval.tasks import TaskManager

from tests.text.samples import SMOL

QUESTIONS = [
    ("The capital of France is", ["Paris", "a city on the Moon"]),
    ("Water freezes at", ["zero degrees Celsius", "noon"]),
    ("One, two, three,", ["four", "🎉 naïve"]),
    ("Bees make", ["honey", "steel girders"]),
]


def test_lm_eval_log_likelihoods_equal_those_of_its_hf_backend(server, tmp_path):
    jsonl_lines = (json.dumps({"text": text, "choices": choices}) for text, choices in QUESTIONS)
    (tmp_path / "questions.jsonl").write_text("\n".join(jsonl_lines))
    task = {
        "task": "questions",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "questions.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "questions.yaml").write_text(json.dumps(task))

    def evaluate_backend(backend, **arguments):
        results = lm_eval.simple_evaluate(
            backend,
            arguments,
            tasks=["questions"],
            task_manager=TaskManager(include_path=str(tmp_path), include_defaults=False),
            batch_size=4,
            device="cpu",
            bootstrap_iters=0,
        )
        return [pair for row in results["samples"]["questions"] for pair in row["filtered_resps"]]

    actual = evaluate_backend(
        "local-completions", model=SMOL, base_url=f"{server.url}/v1/completions"
    )
    expected = evaluate_backend("hf", pretrained=SMOL, dtype="float32")
    max_difference = max(
        abs(actual_logprob - expected_logprob)
        for (actual_logprob, _), (expected_logprob, _) in zip(actual, expected, strict=True)
    )
    print(f"The log-likelihoods differ by {max_difference:.1e} at most.")
    assert (len(actual), max_difference) == (8, pytest.approx(0, abs=1e-3))
    assert [is_greedy for _, is_greedy in actual] == [is_greedy for _, is_greedy in expected]


def test_guidellm_receives_the_requested_output_lengths(server, tmp_path):
    options = {
        "--backend": f"kind=openai_http,target={server.url}",
        "--profile": "kind=concurrent,streams=2",
        "--constraint": "kind=max_requests,count=4",
        "--data": "kind=synthetic_text,prompt_tokens=16,output_tokens=8",
        "--output": "kind=json,path=report.json",
    }
    arguments = [argument for option in options.items() for argument in option]
    command = [Path(sys.executable).with_name("guidellm"), "run", "--disable-console", *arguments]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=300)
    [benchmark] = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    assert benchmark["requests"]["errored"] == []
    assert [request["output_tokens"] for request in benchmark["requests"]["successful"]] == [8] * 4
