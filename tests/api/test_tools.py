"""Tool calls and reasoning, from a random model or from one whose output a grammar forces."""

import json
from dataclasses import replace
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from counterpoint.engine.protocol import GrammarSpec
from counterpoint.text.chat_template import ChatTemplate
from tests.api.harness import CHAT_PATH, MESSAGES, assert_error_response


class Weather(BaseModel):
    """The weather in a city."""

    city: Literal["Oslo", "Lima"]


WEATHER_TOOL = openai.pydantic_function_tool(Weather)
CLOCK_TOOL = {"type": "function", "function": {"name": "clock"}}
FIND_TOOL = {"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}}
FIND_CALL_TEXT = '<tool_call>\n{"name": "find", "arguments": {"word": "é"}}\n</tool_call>'
PARSED_FIND_CALL = ("find", {"word": "é"})
REASONING_TEMPLATE = "{{ messages[0].content.split('</think>')[-1] }}{{ assistant_prefix }}"


@pytest.fixture
def force_output(long_context_server, monkeypatch):
    """A function that forces the model's output. Its arguments are texts and token ids."""

    def set_output(*parts):
        rules = [json.dumps(part) if isinstance(part, str) else f"<[{part}]>" for part in parts]
        grammar = GrammarSpec("start: " + " ".join(rules), field="forced_output")
        add_requests = long_context_server.engine.add_requests
        monkeypatch.setattr(
            long_context_server.engine,
            "add_requests",
            lambda requests: add_requests(
                [replace(request, grammar_spec=grammar) for request in requests]
            ),
        )

    return set_output


@pytest.fixture
def reasoning_template(long_context_server, monkeypatch):
    template = ChatTemplate.from_tokenizer(
        long_context_server.llm.model.tokenizer, REASONING_TEMPLATE
    )
    monkeypatch.setitem(vars(long_context_server.llm.model), "chat_template", template)


def get_parsed_message(server, messages=MESSAGES, assistant_prefix="", **fields):
    """Return (reasoning, content, calls, finish reason), and check that streaming agrees."""
    fields = {"model": server.llm.model.name, "messages": messages, "seed": 0, **fields}
    fields["extra_body"] = {"chat_template_kwargs": {"assistant_prefix": assistant_prefix}}
    full_response = server.client.chat.completions.create(**fields)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in server.client.chat.completions.create(stream=True, **fields):
        state.handle_chunk(chunk)

    def extract_message(response):
        [choice] = response.choices
        message = choice.message
        calls = [call.function for call in message.tool_calls or ()]
        calls = [(call.name, json.loads(call.arguments)) for call in calls]
        reasoning = message.model_extra.get("reasoning")
        assert message.model_extra.get("reasoning_content") == reasoning
        return reasoning, message.content or "", calls, choice.finish_reason

    assert extract_message(state.current_completion_snapshot) == extract_message(full_response)
    return extract_message(full_response)


def test_a_tool_call_and_its_result_round_trip(long_context_server, oracle):
    fields = {"model": long_context_server.llm.model.name, "tools": [WEATHER_TOOL], "seed": 0}
    response = long_context_server.client.chat.completions.parse(
        messages=MESSAGES, tool_choice="required", parallel_tool_calls=False, **fields
    )
    message = response.choices[0].message
    [call] = message.tool_calls
    assert (message.content, response.choices[0].finish_reason) == (None, "tool_calls")

    result = {"role": "tool", "tool_call_id": call.id, "content": "Rain<|im_end|>"}
    messages = [*MESSAGES, message.model_dump(), result]
    token_ids = long_context_server.post(
        "/tokenize", messages=messages, tools=[WEATHER_TOOL]
    ).json()["tokens"]
    rendered_prompt = oracle.tokenizer.decode(token_ids)
    assert "The weather in a city." in rendered_prompt
    assert f'"arguments": {{"city": "{call.function.parsed_arguments.city}"}}' in rendered_prompt
    assert "<tool_response>\nRain<|im_end|>\n</tool_response>" in rendered_prompt
    assert token_ids.count(oracle.tokenizer.eos_token_id) == 4  # one for each turn
    response = long_context_server.client.chat.completions.create(
        messages=messages, max_tokens=2, **fields
    )
    assert response.usage.prompt_tokens == len(token_ids)


def test_a_named_function_is_called_once(long_context_server):
    response = get_parsed_message(
        long_context_server, tools=[WEATHER_TOOL, CLOCK_TOOL], tool_choice=CLOCK_TOOL
    )
    assert response == (None, "", [("clock", {})], "tool_calls")


@pytest.mark.parametrize("word", ["</tool_call>", "}\n</tool_call>\n<tool_call>"])
def test_the_arguments_of_an_enforced_call_may_contain_tool_call_tags(long_context_server, word):
    schema = {"type": "object", "const": {"word": word}}
    find_tool = {"type": "function", "function": {"name": "find", "parameters": schema}}
    response = get_parsed_message(
        long_context_server, tools=[find_tool], tool_choice="required", parallel_tool_calls=False
    )
    assert response == (None, "", [("find", {"word": word})], "tool_calls")


def test_a_required_call_needs_a_schema_that_can_be_enforced(long_context_server):
    unenforceable_tool = {
        "type": "function",
        "function": {"name": "f", "parameters": {"not": {"const": {}}}},
    }
    assert (
        assert_error_response(
            long_context_server.post(CHAT_PATH, tools=[unenforceable_tool], tool_choice="required")
        )["param"]
        == "tools"
    )
    assert long_context_server.post(CHAT_PATH, tools=[unenforceable_tool]).status_code == 200


def test_tool_choice_none_hides_the_tools(long_context_server):
    assert get_parsed_message(
        long_context_server, tools=[CLOCK_TOOL], tool_choice="none", max_tokens=4
    ) == get_parsed_message(long_context_server, max_tokens=4)


@pytest.mark.parametrize(
    ("model_output", "content", "calls"),
    [
        (
            f"Let me look.\n{FIND_CALL_TEXT}\n{FIND_CALL_TEXT}",
            "Let me look.",
            [PARSED_FIND_CALL] * 2,
        ),
        (
            '<tool_call>[{"name": "find", "arguments": {"word": "é"}}]</tool_call>',
            "",
            [PARSED_FIND_CALL],
        ),
        (FIND_CALL_TEXT.removesuffix("</tool_call>"), "", [PARSED_FIND_CALL]),
        ("1 < 2 <tool", "1 < 2 <tool", []),
        ("So <tool_call>{oops}</tool_call> then", "So <tool_call>{oops}</tool_call> then", []),
        ("<tool_call>[1]</tool_call>", "<tool_call>[1]</tool_call>", []),
        (FIND_CALL_TEXT + '<tool_call>{"name": "fi', '<tool_call>{"name": "fi', [PARSED_FIND_CALL]),
    ],
    ids=["two", "list", "unclosed", "none", "malformed", "nameless", "truncated"],
)
def test_calls_are_parsed_and_all_else_is_content(
    long_context_server, force_output, model_output, content, calls
):
    force_output(model_output)
    assert get_parsed_message(long_context_server, tools=[FIND_TOOL]) == (
        None,
        content,
        calls,
        "tool_calls" if calls else "stop",
    )


def test_without_parallel_calls_only_the_first_is_returned(long_context_server, force_output):
    force_output(FIND_CALL_TEXT * 2)
    _, _, calls, _ = get_parsed_message(
        long_context_server, tools=[FIND_TOOL], parallel_tool_calls=False
    )
    assert calls == [PARSED_FIND_CALL]


def test_without_tools_tags_are_content(long_context_server, force_output):
    force_output(f" <think>a</think>{FIND_CALL_TEXT}")
    assert get_parsed_message(long_context_server) == (
        None,
        f" <think>a</think>{FIND_CALL_TEXT}",
        [],
        "stop",
    )


def test_a_checkpoints_response_template_determines_the_parsing(
    long_context_server, oracle, force_output, monkeypatch
):
    call = {
        "open_pattern": r"<gh_stars>(?P<name>\w+)",
        "close": "<filename>",
        "content": "kv-lines",
        "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
    }
    fields = {"thinking": {"open": "<reponame>", "close": "."}, "tool_calls": call, "content": {}}
    template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    monkeypatch.setattr(long_context_server.llm.model.tokenizer, "response_template", template)
    reasoning_start_id, call_start_id, call_end_id, unrelated_special_id = oracle.tokenizer.encode(
        "<reponame><gh_stars><filename><file_sep>"
    )
    force_output(
        reasoning_start_id,
        "Hm. Wait",
        unrelated_special_id,
        call_start_id,
        "find\nword: é",
        call_end_id,
    )
    assert get_parsed_message(long_context_server, tools=[FIND_TOOL]) == (
        "Hm",
        "Wait",
        [PARSED_FIND_CALL],
        "tool_calls",
    )


@pytest.mark.parametrize(
    ("assistant_prefix", "model_output", "reasoning", "content"),
    [
        ("", "<think>\nLight scatters.\n</think>\n\nIt is.", "Light scatters.", "It is."),
        ("<think>\n", "Light scatters.</think>It is.", "Light scatters.", "It is."),
        ("<think>\n", "Light", "Light", ""),
        ("<think>\n\n</think>\n\n", "It is.", None, "It is."),
        ("", "Write <think> first.", None, "Write <think> first."),
    ],
)
@pytest.mark.usefixtures("reasoning_template")
def test_reasoning_is_returned_separately(
    long_context_server, force_output, assistant_prefix, model_output, reasoning, content
):
    force_output(model_output)
    assert get_parsed_message(long_context_server, assistant_prefix=assistant_prefix) == (
        reasoning,
        content,
        [],
        "stop",
    )


@pytest.mark.parametrize("reasoning", ["Hm", "t", None])
@pytest.mark.parametrize("content", ["<tool_call>{oops}</tool_call>", 't<tool_call>{"name": "fi'])
@pytest.mark.usefixtures("reasoning_template")
def test_an_invalid_call_after_reasoning_returns_no_reasoning_tag_as_content(
    long_context_server, force_output, reasoning, content
):
    force_output(f"<think>{reasoning or ''}</think>{content}")
    message = get_parsed_message(long_context_server, tools=[FIND_TOOL])
    assert message == (reasoning, content, [], "stop")


@pytest.mark.usefixtures("reasoning_template")
def test_reasoning_that_the_prompt_started_is_not_constrained(long_context_server):
    fields = {"response_format": {"type": "json_object"}, "max_tokens": 5}
    reasoning, content, _, _ = get_parsed_message(
        long_context_server, assistant_prefix="<think>", **fields
    )
    assert (content, reasoning.startswith("{")) == ("", False)


@pytest.mark.parametrize(
    ("assistant_prefix", "model_output", "reasoning"),
    [("", "", None), ("<think>", "Hm</think>\n\n", "Hm")],
)
@pytest.mark.usefixtures("reasoning_template")
def test_an_answer_keeps_the_whitespace_that_its_regex_requires(
    long_context_server, force_output, assistant_prefix, model_output, reasoning
):
    force_output(f"{model_output} yes\n")
    fields = {
        "chat_template_kwargs": {"assistant_prefix": assistant_prefix},
        "regex": " yes\n",
        "max_tokens": 20,
    }
    [choice] = long_context_server.post(CHAT_PATH, tools=[FIND_TOOL], **fields).json()["choices"]
    assert (choice["message"].get("reasoning"), choice["message"]["content"]) == (
        reasoning,
        " yes\n",
    )
