"""The examples in docs/api.md run, and each recipe in docs/recipes.md equals its formula."""

import json
import math
import re
from pathlib import Path

import pytest
import torch

from counterpoint.entrypoints.http.openai.chat import ChatRequest
from counterpoint.entrypoints.http.openai.completions import CompletionRequest
from counterpoint.params.contrastive import ContrastiveParams
from tests.api.long_context_models import create_long_context_models

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"
API_DOCS = (DOCS_DIRECTORY / "api.md").read_text()
NUM_TOKENS = 6


def extract_curl_requests(text):
    curl_requests = re.findall(r"curl http://127.0.0.1:8000(\S+) -d '(.*?)'", text, re.DOTALL)
    return [(path, json.loads(body)) for path, body in curl_requests]


def test_the_api_page_names_every_field():
    fields = (
        CompletionRequest.model_fields | ChatRequest.model_fields | ContrastiveParams.model_fields
    )
    assert [name for name in fields if f"`{name}`" not in API_DOCS] == []


def test_the_examples_on_the_api_page_run(long_context_server):
    curl_requests = extract_curl_requests(API_DOCS)
    programs = re.findall(r"```python\n(.*?)```", API_DOCS, re.DOTALL)
    assert len(curl_requests) == API_DOCS.count("curl ")
    assert programs
    for path, body in curl_requests:
        long_context_server.http.post(path, json=body).raise_for_status()
    namespace = {"__name__": "manual"}
    for program in programs:
        exec(program.replace("http://127.0.0.1:8000", long_context_server.url), namespace)
    namespace["client"].close()


@pytest.fixture(scope="module")
def compute_next_logprobs(oracle):
    """A function from a model's name, a prompt and an output to the next token's logprobs."""
    models = create_long_context_models(oracle.tokenizer)

    def compute_logprobs(name, prompt, output, temperature=1.0):
        if isinstance(prompt, str):
            prompt = oracle.tokenizer.encode(prompt)
        logits = models[name](torch.tensor([prompt + output]), logits_to_keep=1).logits[0, -1]
        return (logits / temperature).log_softmax(-1)

    return compute_logprobs


def run_recipe(long_context_server, oracle, title):
    """Send the request under the heading `title`. Return its prompt's ids and its output text."""
    section = (DOCS_DIRECTORY / "recipes.md").read_text().partition(f"## {title}\n")[2]
    path, body = extract_curl_requests(section)[0]
    response = long_context_server.http.post(path, json=body | {"max_tokens": NUM_TOKENS})
    [choice] = response.json()["choices"]
    if "messages" in body:
        return oracle.encode_chat(body["messages"]), choice["message"]["content"]
    return oracle.tokenizer.encode(body["prompt"]), choice["text"]


def mask_implausible(scores, expert, alpha):
    return scores.masked_fill(expert < expert.max() + math.log(alpha), -math.inf)


@pytest.mark.parametrize(
    "title", ["DExperts", "Proxy tuning", "Negative prompts", "Context-aware decoding"]
)
def test_a_recipe_with_terms_equals_its_formula(
    long_context_server, oracle, compute_next_logprobs, title
):
    prompt, text = run_recipe(long_context_server, oracle, title)
    negative_prompt = oracle.encode_chat(
        [{"role": "user", "content": "Describe the sea in florid verse."}]
    )
    output = []
    for _ in range(NUM_TOKENS):
        base, amateur, tuned = (
            compute_next_logprobs(name, prompt, output) for name in ("expert", "amateur", "tuned")
        )
        negative = compute_next_logprobs("expert", negative_prompt, output)
        without_context = compute_next_logprobs("expert", "The colour of the bridge is", output)
        scores = {
            "DExperts": mask_implausible(base + 2 * (tuned - amateur), base, 0.02),
            "Proxy tuning": base + tuned - amateur,
            "Negative prompts": negative + 1.5 * (base - negative),
            "Context-aware decoding": (1 + 0.5) * base - 0.5 * without_context,
        }
        output.append(int(scores[title].argmax()))
    assert text == oracle.tokenizer.decode(output)


def test_the_papers_beam_search_equals_its_formula(
    long_context_server, oracle, compute_next_logprobs
):
    prompt, text = run_recipe(long_context_server, oracle, "Beam search")
    beams = [(0.0, [])]
    for _ in range(NUM_TOKENS):
        candidates = []
        for beam_score, output in beams:
            expert = compute_next_logprobs("expert", prompt, output)
            top_candidates = mask_implausible(
                expert - compute_next_logprobs("amateur", prompt[-1:], output, 0.5), expert, 0.1
            ).topk(5)
            candidates += [
                (beam_score + float(score), [*output, int(token_id)])
                for score, token_id in zip(*top_candidates, strict=True)
            ]
        beams = sorted(candidates, reverse=True)[:5]
    assert text == oracle.tokenizer.decode(beams[0][1])
