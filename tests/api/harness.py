"""Runs a real server with tiny models on loopback, and computes its expected output."""

import json
import math
import socket
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import httpx
import openai
import torch
from fastapi import FastAPI
from prometheus_client.parser import text_string_to_metric_families

from counterpoint.config import ServeSettings
from counterpoint.entrypoints.http import server
from counterpoint.entrypoints.http.app import create_app
from counterpoint.frontend.async_llm import AsyncLLM
from tests.tiny import create_tiny_model

PROMPT = "The best way to learn a new language is"
MESSAGES = [{"role": "user", "content": "Why is the sky blue?"}]
COMPLETIONS_PATH = "/v1/completions"
CHAT_PATH = "/v1/chat/completions"
TIMEOUT_SECONDS = 60  # only a failing test waits this long


def save_model(directory, tokenizer, variant, seed, **settings):
    """Save and return a tiny model whose vocabulary has `8 * seed` more ids than the tokenizer."""
    special_ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    model = create_tiny_model(
        variant, seed, vocab_size=len(tokenizer) + 8 * seed, **special_ids, **settings
    )
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return model


@dataclass
class Oracle:
    """A reference implementation of contrastive decoding on transformers, without a KV cache."""

    tokenizer: Any
    expert: Any
    amateur: Any

    def compute_logprobs(self, token_ids, model=None, temperature=1.0):
        logits = (model or self.expert)(torch.tensor([token_ids])).logits[0]
        return (logits / temperature).log_softmax(-1)[:, : len(self.tokenizer)]

    def generate_token_ids(
        self,
        prompt,
        num_tokens,
        alpha=0.1,
        base_weight=1.0,
        amateur_weight=1.0,
        amateur_temperature=1.0,
        amateur_context="full",
    ):
        amateur_prompt = prompt if amateur_context == "full" else prompt[-1:]
        output = []
        for _ in range(num_tokens):
            expert = self.compute_logprobs(prompt + output)[-1]
            amateur = self.compute_logprobs(
                amateur_prompt + output, self.amateur, amateur_temperature
            )[-1]
            score = base_weight * expert - amateur_weight * amateur
            score[expert.exp() < alpha * expert.exp().max()] = -torch.inf
            output.append(int(score.argmax()))
        return output

    def generate_text(self, prompt, num_tokens, **contrast):
        token_ids = self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        return self.tokenizer.decode(
            self.generate_token_ids(token_ids, num_tokens, **contrast), True
        )

    def encode_chat(self, messages):
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


@dataclass
class ServerHandle:
    """A server that runs in this process, with clients for sending requests to it."""

    app: FastAPI
    llm: AsyncLLM
    url: str
    http: httpx.Client
    client: openai.OpenAI
    server: server.DrainingServer

    @property
    def engine(self):
        return self.llm.engine

    def post(self, path, **fields):
        """Post `fields` as JSON, which may contain NaN and lone surrogates.

        For completions and chat, `fields` override the fields of a valid default body.
        """
        defaults = {"prompt": PROMPT, "max_tokens": 4} if path == COMPLETIONS_PATH else {}
        defaults = {"messages": MESSAGES, "max_tokens": 4} if path == CHAT_PATH else defaults
        return self.http.post(path, content=json.dumps(defaults | fields))

    def create_completion(self, prompt=PROMPT, max_tokens=8, temperature=0, **fields):
        """Call the OpenAI client. Fields that it does not define are sent in `extra_body`."""
        stream = fields.pop("stream", False)
        return self.client.completions.create(
            model=fields.pop("model", self.llm.model.name),
            prompt=prompt,
            max_tokens=max_tokens,
            temperature=temperature,
            stream=stream,
            extra_body=fields,
        )

    def generate_text(self, *arguments, **fields):
        return self.create_completion(*arguments, **fields).choices[0].text

    def send_raw_request(self, path, body, content_length=None):
        """Send a request on a new socket, which the caller may close at any time."""
        address = self.http.base_url.host, self.http.base_url.port
        connection = socket.create_connection(address, TIMEOUT_SECONDS)
        request_head = (
            f"POST {path} HTTP/1.1\r\nHost: localhost\r\n"
            f"Content-Length: {content_length or len(body)}"
        )
        connection.sendall(f"{request_head}\r\n\r\n".encode() + body)
        return connection

    def get_metrics(self):
        return read_metrics(self.http)

    def wait_until_idle(self):
        def is_idle():
            stats = self.engine.stats
            is_busy = self.engine.awaiting_outputs_since < math.inf
            return not (
                is_busy or stats.num_running or stats.num_waiting or any(stats.kv_usage.values())
            )

        wait_until(is_idle)


@contextmanager
def run_server(*flags):
    settings = ServeSettings.from_command_line("serve", [str(flag) for flag in flags])
    llm = AsyncLLM.from_settings(settings)
    llm.heartbeat_interval = 0.2
    app = create_app(llm, settings.http_config)
    draining_server = server.DrainingServer(app, settings.drain_timeout)
    with server.create_listener("127.0.0.1", 0) as listener:
        url = server.get_url(listener)
        with (
            server.run_in_background(draining_server, listener),
            httpx.Client(base_url=url, timeout=TIMEOUT_SECONDS) as http,
            openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client,
        ):
            http.get("/health").raise_for_status()
            yield ServerHandle(app, llm, url, http, client, draining_server)


def read_metrics(http):
    """Return every sample's value, keyed by its unprefixed name and label values.

    An example key is "request_success_total stop".
    """
    families = text_string_to_metric_families(http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return Counter(
        {
            " ".join(
                [sample.name.removeprefix("counterpoint_"), *sample.labels.values()]
            ): sample.value
            for sample in samples
        }
    )


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "timed out waiting for the condition"
        time.sleep(0.005)


def parse_strict_json(text):
    def reject_constant(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=reject_constant)


def parse_sse_events(response):
    """Check the framing of a stream, and return its chunks."""
    assert response.headers["content-type"].startswith("text/event-stream")
    *blocks, last_event, remainder = response.text.split("\n\n")
    assert (last_event, remainder) == ("data: [DONE]", "")
    assert all(block.startswith(("data: ", ": ")) for block in blocks)
    return [parse_strict_json(block[6:]) for block in blocks if block.startswith("data: ")]


def assert_error_response(response, status=400):
    """Check the status and the shape of an error response, and return its `error` object."""
    assert response.status_code == status, response.text
    error = parse_strict_json(response.text)["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error
