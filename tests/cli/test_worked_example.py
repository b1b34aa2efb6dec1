"""With no flags, the server (expert gpt2-large, amateur gpt2) reproduces worked-example.json."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from tests.cli.process import read_until, start_server_process

EXAMPLE = json.loads(Path(__file__).with_name("worked-example.json").read_text("utf-8"))
CASES = EXAMPLE["cases"]

pytestmark = pytest.mark.large


@pytest.fixture(scope="module")
def generate_text():
    with (
        start_server_process() as (process, url),
        openai.OpenAI(base_url=f"{url}/v1", api_key="unused") as client,
    ):
        read_until(process, "curl")  # the server prints a curl example once it is ready

        def generate_text(case, stream=False):
            response = client.completions.create(
                model=EXAMPLE["expert"],
                prompt=EXAMPLE["prompt"],
                temperature=EXAMPLE["temperature"],
                max_tokens=case["max_tokens"],
                stream=stream,
                extra_body={"contrastive": case["contrastive"]},
            )
            return "".join(chunk.choices[0].text for chunk in (response if stream else [response]))

        yield generate_text


@pytest.mark.parametrize("case", CASES, ids=lambda case: str(case["contrastive"]))
def test_each_text_matches_when_generated_alone(generate_text, case):
    assert generate_text(case) == case["text"]


def test_all_texts_match_when_streamed_concurrently(generate_text):
    with ThreadPoolExecutor(len(CASES)) as pool:
        texts = list(pool.map(lambda case: generate_text(case, stream=True), CASES))
    assert texts == [case["text"] for case in CASES]
