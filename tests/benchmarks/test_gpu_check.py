"""The GPU check: its generated models, the faults that it detects, and its dry run."""

import copy
import json
import math
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.gpu_check import cases, weights
from benchmarks.gpu_check.checkpoints import has_checkpoints, load_checkpoints, save_checkpoints
from benchmarks.gpu_check.correctness import BFLOAT16_CHECK, summarize_errors
from benchmarks.gpu_check.oracle import Errors, Oracle, Reference, compute_selection_errors
from benchmarks.gpu_check.report import Report
from benchmarks.gpu_check.timing import find_max_gap
from benchmarks.gpu_check.tokenizer import VocabularyLayout, build_tokenizer
from benchmarks.gpu_check.weights import ModelShape, PairConfig

CONFIG = PairConfig(
    ModelShape(128, 64, 3, 4, 2), ModelShape(64, 64, 2, 2, 1), 4096, 96, torch.float32
)
LAYOUT = VocabularyLayout(CONFIG.vocab_size)


@pytest.fixture(scope="module")
def oracle():
    models = weights.allocate_models(CONFIG, "cpu")
    weights.initialize_weights(models, LAYOUT)
    return Oracle(models, build_tokenizer(LAYOUT))


def generate_greedily(models, prompts, amateur_weight, token_count):
    """Return the outputs, the agreement and the mean plausible set size.

    The agreement is the fraction of output tokens that equal the amateur's top-1 token.
    """
    token_ids, matches, plausible_counts = torch.tensor(prompts), [], []
    for _ in range(token_count):
        expert = weights.compute_logits(models["expert"], token_ids, 1)[:, 0]
        amateur = weights.compute_logits(models["amateur"], token_ids, 1)[:, 0]
        plausible = expert >= expert.amax(-1, keepdim=True) + math.log(weights.ALPHA)
        chosen = (expert - amateur_weight * amateur).where(plausible, -math.inf).argmax(-1)
        matches.append(chosen == amateur.argmax(-1))
        plausible_counts.append(plausible.sum(-1))
        token_ids = torch.cat([token_ids, chosen[:, None]], dim=1)
    return (
        token_ids[:, -token_count:].tolist(),
        torch.cat(matches).float().mean().item(),
        torch.cat(plausible_counts).float().mean().item(),
    )


def sample_prompts(token_ids, prompt_count):
    generator = random.Random(0)
    return [generator.choices(token_ids, k=48) for _ in range(prompt_count)]


@pytest.mark.parametrize(
    ("uses_shared_ids", "amateur_weight", "min_agreement", "max_agreement"),
    [(False, 1, 0, 0.02), (True, 1 / 3, 0.62, 0.78)],
)
def test_the_amateur_agrees_with_the_output_only_for_prompts_from_shared_ids(
    oracle, uses_shared_ids, amateur_weight, min_agreement, max_agreement
):
    prompts = sample_prompts(LAYOUT.shared_ids if uses_shared_ids else LAYOUT.independent_ids, 12)
    outputs, agreement, plausible_count = generate_greedily(
        oracle.models, prompts, amateur_weight, 24
    )
    assert min_agreement <= agreement <= max_agreement
    assert 4 < plausible_count < 20
    assert sum(len(set(output)) for output in outputs) > 0.9 * 12 * 24
    for output in outputs:
        assert all((token_id in LAYOUT.shared_ids) == uses_shared_ids for token_id in output)
        assert oracle.encode_text(oracle.tokenizer.decode(output)) == output


def swap_value_heads(model):
    for layer in model.model.layers:
        weight = layer.self_attn.v_proj.weight
        weight.copy_(weight.roll(layer.self_attn.head_dim, dims=0))


def change_softmax_scale(model):
    for layer in model.model.layers:
        layer.self_attn.scaling *= math.sqrt(2)


def skip_first_kv_block(model):
    def mask_block(_, arguments, keywords):
        mask = torch.ones_like(keywords["input_ids"])
        mask[:, :16] = 0
        return arguments, keywords | {"attention_mask": mask}

    model.model.register_forward_pre_hook(mask_block, with_kwargs=True)


def round_to_bfloat16(model):
    for parameter in model.parameters():
        parameter.data = parameter.bfloat16()


@pytest.mark.parametrize(
    ("modify_model", "expected_to_pass"),
    [
        (round_to_bfloat16, True),
        (swap_value_heads, False),
        (change_softmax_scale, False),
        (skip_first_kv_block, False),
    ],
)
def test_the_tolerance_accepts_rounding_and_rejects_wrong_attention(
    oracle, modify_model, expected_to_pass
):
    expert = copy.deepcopy(oracle.models["expert"])
    modify_model(expert)
    [prompt] = sample_prompts(LAYOUT.independent_ids, 1)
    [output], _, _ = generate_greedily(oracle.models | {"expert": expert}, [prompt], 1, 32)
    response = {
        "choices": [{"text": oracle.tokenizer.decode(output), "finish_reason": "length"}],
        "usage": {"prompt_tokens": len(prompt), "completion_tokens": 32},
    }
    errors = oracle.verify_response(cases.GREEDY | {"prompt": prompt, "max_tokens": 32}, response)
    values, passed = summarize_errors({"alone": errors}, BFLOAT16_CHECK, uses_shared_ids=False)
    assert passed == expected_to_pass, values


@pytest.mark.parametrize(
    ("fields", "token_id", "expected_error"),
    [
        ({"temperature": 0}, 0, 0),
        ({"temperature": 0}, 1, 1),
        ({"temperature": 1}, 2, 0),
        ({"temperature": 1}, 3, 0.5),
        ({"temperature": 1, "top_k": 2}, 1, 0),
        ({"temperature": 1, "top_k": 2}, 2, 1),
        ({"temperature": 1, "top_p": 0.7}, 1, 0),
        ({"temperature": 1, "top_p": 0.5}, 1, 0.64),
    ],
)
def test_selection_error_is_the_min_tolerance_that_allows_the_token(
    fields, token_id, expected_error
):
    logits = -torch.arange(1024.0)[None]
    # Token i has the logit -i and the plausibility margin 2.5 - i, so tokens 0 to 2 are plausible.
    reference = Reference(logits, logits, [], logits, logits + 2.5, weight_norm=1)
    [error] = compute_selection_errors(fields, reference, [token_id])
    assert error == pytest.approx(expected_error, rel=0.1)


@pytest.mark.parametrize("logprob_errors", [[0, math.nan], [0.5] * 10, [*[0] * 99, 1.5]])
def test_nan_biased_and_outlying_logprobs_fail(logprob_errors):
    errors = {"alone": Errors(logprob=logprob_errors)}
    assert not summarize_errors(errors, BFLOAT16_CHECK, uses_shared_ids=False)[1]


def test_checkpoints_are_reused_only_for_the_same_configuration(tmp_path, oracle):
    config = CONFIG._replace(dtype=torch.bfloat16)
    saved, loaded = (weights.allocate_models(config, "cpu") for _ in range(2))
    save_checkpoints(tmp_path, config, saved, oracle.tokenizer)
    assert has_checkpoints(tmp_path, config)
    assert not has_checkpoints(tmp_path, CONFIG)
    load_checkpoints(tmp_path, loaded)
    for role, model in saved.items():
        for restored in loaded[role], AutoModelForCausalLM.from_pretrained(tmp_path / role):
            torch.testing.assert_close(restored.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_find_max_gap_ignores_gaps_outside_the_time_range():
    assert find_max_gap([0, 9, 12, 13, 15, 30], start_time=10, end_time=14) == 3


def test_a_failure_is_saved_and_the_run_continues(tmp_path):
    report = Report(tmp_path / "results.json")
    with report.catch_failure("first"):
        raise TimeoutError
    report.add_result("second", {"tokens_per_s": 1.0})
    assert report.failed_labels == ["first"]
    assert json.loads(report.output_path.read_text()) == {
        "first": {"error": "TimeoutError()", "failed": True},
        "second": {"tokens_per_s": 1.0, "failed": False},
    }


def test_the_dry_run_checks_and_times_every_case(tmp_path):
    script, output_path = Path(__file__).parents[2] / "benchmarks/gpu.py", tmp_path / "results.json"
    command = [sys.executable, script, "--dry-run", "--http", "--output", output_path]
    process = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert process.returncode == 0, process.stdout + process.stderr
    results = json.loads(output_path.read_text())
    assert {case.label for case in cases.CASES} >= cases.TARGETS.keys()
    assert results.keys() >= {case.label for case in cases.CASES}
    assert results.keys() >= {"check beams", "check beams [no drafts]", "startup [no drafts]"}
    assert results["greedy c=1 128/128 [no drafts]"]["speculation_speedup"] > 0
