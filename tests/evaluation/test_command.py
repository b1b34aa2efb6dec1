"""Tests for `counterpoint eval` on tiny models, against the oracle."""

import json
import math

import pytest
import torch
from transformers import AutoModel

from counterpoint.engine.engine import Engine
from counterpoint.engine.protocol import ScoreTerm
from counterpoint.entrypoints.cli.main import main
from counterpoint.evaluation.prompts import read_prompts
from counterpoint.evaluation.runs import MethodRunner
from tests.api.harness import Oracle, save_model
from tests.text.samples import SMOL, get_hf_tokenizer

PROMPTS = ["The <b>ferry</b> left", "Bread rises because of the"]
MAX_TOKENS = 6


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    model_directory, tokenizer = tmp_path_factory.mktemp("models"), get_hf_tokenizer(SMOL)
    expert = save_model(model_directory / "expert", tokenizer, "llama", seed=0)
    amateur = save_model(model_directory / "amateur", tokenizer, "gpt2", seed=1)
    return model_directory, Oracle(tokenizer, expert, amateur)


@pytest.fixture
def run_evaluation(models, tmp_path):
    """Return a function that runs the command and returns its exit status and results by method."""

    def run_evaluation(
        flags, *extra_arguments, records=tuple({"prompt": prompt} for prompt in PROMPTS)
    ):
        (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, records)))
        status = main(
            [
                *("eval", f"--expert={models[0] / 'expert'}", f"--amateur={models[0] / 'amateur'}"),
                *(f"--prompts={tmp_path / 'prompts.jsonl'}", f"--output={tmp_path}"),
                *f"--max-tokens {MAX_TOKENS} --encoder none --kv-cache-tokens 1024".split(),
                *f"--speculation off {flags}".split(),
                *extra_arguments,
            ]
        )
        path = tmp_path / "results.json"
        results = json.loads(path.read_text())["results"] if path.exists() else []
        return status, {result["name"]: result for result in results}

    return run_evaluation


def test_texts_and_scores_match_the_oracle(models, run_evaluation, tmp_path, capsys):
    model_directory, oracle = models
    records = [{"prompt": prompt, "reference": "one two one two one"} for prompt in PROMPTS]
    _, results = run_evaluation(
        "--suppress-eos", f"--encoder={model_directory / 'expert'}", records=records
    )
    assert len(results) == 4 + 6 + 1  # default methods, default sweep values, "real text"
    for name, contrastive_params in {
        "greedy": {"amateur_weight": 0},
        "contrastive": {},
        "alpha 0.4": {"alpha": 0.4},
        "amateur_weight 0.25": {"amateur_weight": 0.25},
    }.items():
        expected = [
            oracle.generate_text(prompt, MAX_TOKENS, **contrastive_params) for prompt in PROMPTS
        ]
        assert results[name]["texts"] == expected
    assert results["real text"]["metrics"]["diversity"]["value"] == pytest.approx(100 / 3)

    encoder, logprobs, cosines = AutoModel.from_pretrained(model_directory / "expert"), [], []
    for prompt, text in zip(PROMPTS, results["contrastive"]["texts"], strict=True):
        prompt_ids = oracle.tokenizer.encode(prompt)
        output_ids = oracle.generate_token_ids(prompt_ids, MAX_TOKENS)
        all_logprobs = oracle.compute_logprobs(prompt_ids + output_ids)
        output_position_logprobs = all_logprobs[len(prompt_ids) - 1 :]
        logprobs += output_position_logprobs[range(MAX_TOKENS), output_ids].tolist()
        input_ids = [torch.tensor([oracle.tokenizer.encode(string)]) for string in (prompt, text)]
        embeddings = [encoder(tensor)[0].mean(1) for tensor in input_ids]
        cosines += torch.cosine_similarity(*embeddings).tolist()
    metrics = {
        name: estimate["value"] for name, estimate in results["contrastive"]["metrics"].items()
    }
    assert metrics["perplexity"] == pytest.approx(math.exp(-sum(logprobs) / len(logprobs)), 1e-3)
    assert metrics["coherence"] == pytest.approx(sum(cosines) / 2, abs=1e-4)

    assert "| contrastive " in capsys.readouterr().out
    html = (tmp_path / "report.html").read_text()
    assert "&lt;b&gt;ferry" in html
    assert "<b>" not in html


def test_chat_prompts_use_the_chat_template_and_answers_are_scored(models, run_evaluation):
    oracle = models[1]
    messages = [{"role": "user", "content": "Why?"}]
    expected = oracle.generate_text(oracle.encode_chat(messages), MAX_TOKENS, amateur_weight=0.1)
    records = [{"prompt": "Why?", "answer": expected}, {"messages": messages, "answer": 123456}]
    _, results = run_evaluation("--chat --methods contrastive", records=records)
    assert results["contrastive"]["texts"] == [expected, expected]
    assert results["contrastive"]["metrics"]["accuracy"]["value"] == 50


def test_an_interrupted_evaluation_keeps_its_completed_runs(run_evaluation, monkeypatch):
    started_methods, run_method = [], MethodRunner.run_method

    async def interrupt_second_run(self, name, fields):
        started_methods.append(name)
        if len(started_methods) == 2:
            raise KeyboardInterrupt
        return await run_method(self, name, fields)

    monkeypatch.setattr(MethodRunner, "run_method", interrupt_second_run)
    status, interrupted_results = run_evaluation("--methods top-k,greedy")
    assert (status, list(interrupted_results)) == (130, ["top-k"])
    status, resumed_results = run_evaluation("--methods top-k,greedy")
    assert (status, resumed_results["top-k"]) == (0, interrupted_results["top-k"])
    assert started_methods == ["top-k", "greedy", "greedy"]

    _, other_prompt_results = run_evaluation(
        "--methods top-k,greedy", records=[{"prompt": "Another"}]
    )
    assert len(other_prompt_results["top-k"]["texts"]) == 1


@pytest.mark.parametrize(
    ("flags", "record", "expected_message"),
    [
        ("", {"prompt": " "}, "line 2: the prompt is empty"),
        ("", {"messages": ["Hi"]}, 'line 2: expected "messages"'),
        ("", {"prompt": "a", "answer": [1]}, 'line 2: expected a string or a number in "answer"'),
        ("--methods greedy", {"prompt": "a " * 200}, "line 2, with greedy: This model's maximum"),
        ('--custom {"x":{"temprature":1}}', {"prompt": "a"}, "cannot set 'temprature'"),
        ('--custom {"x":{"temperature":9}}', {"prompt": "a"}, "with x: temperature"),
        ("--sweep-alpha 0.1,2", {"prompt": "a"}, "--sweep-alpha"),
    ],
)
def test_invalid_input_is_rejected_before_any_run_completes(
    run_evaluation, capsys, flags, record, expected_message
):
    assert run_evaluation(flags, records=[{"prompt": "Valid"}, record]) == (1, {})
    assert expected_message in capsys.readouterr().err


@pytest.mark.parametrize("chat", [False, True])
def test_default_prompts_are_packaged(chat):
    assert [bool(prompt.messages) for prompt in read_prompts(None, chat)] == [chat] * 16


def test_the_paper_settings_reach_the_engine(run_evaluation, monkeypatch):
    requests, add_requests = [], Engine.add_requests

    def record_requests(engine, new_requests, matcher):
        requests.extend(new_requests)
        add_requests(engine, new_requests, matcher)

    monkeypatch.setattr(Engine, "add_requests", record_requests)
    _, results = run_evaluation("--methods paper --suppress-eos")
    request = requests[-1]
    assert request.terms == (ScoreTerm("amateur", request.prompt[-1:], -0.8, 0.5),)
    assert (request.beams.width, request.sampling.alpha, request.min_tokens) == (5, 0.1, MAX_TOKENS)
    assert results["paper"]["metrics"]["perplexity"]["value"] > 1
