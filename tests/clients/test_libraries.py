"""LangChain and LiteLLM: text, streams, structured output, tools and errors."""

from typing import Literal

import litellm
import pytest
from langchain_core.exceptions import ContextOverflowError
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]


class Capital(BaseModel):
    city: Literal["Paris", "Rome"]


@tool("population")
def get_population(city: Literal["Paris", "Rome"]) -> str:
    """How many people live in a city."""
    return "Two million"


@pytest.fixture
def client_kwargs(server):
    connection_kwargs = {"base_url": f"{server.url}/v1", "api_key": "unused"}
    return {"model": server.llm.model.name, "temperature": 0, "max_tokens": 40, **connection_kwargs}


def test_langchain_supports_streams_structured_output_tools_and_errors(client_kwargs):
    model = ChatOpenAI(**client_kwargs)
    text = model.invoke(MESSAGES).content
    assert "Paris" in text
    assert "".join(chunk.content for chunk in model.stream(MESSAGES)) == text
    assert model.with_structured_output(Capital).invoke(MESSAGES) == Capital(city="Paris")

    model_with_tools = model.bind_tools([get_population], tool_choice="population", strict=True)
    assistant_message = model_with_tools.invoke(MESSAGES)
    result = get_population.invoke(assistant_message.tool_calls[0])
    assert model.invoke([*MESSAGES, assistant_message, result]).content
    with pytest.raises(ContextOverflowError):
        model.invoke("word " * 2000)


def test_litellm_supports_streams_structured_output_tools_and_errors(client_kwargs):
    def create_completion(messages=MESSAGES, **fields):
        return litellm.completion(
            messages=messages, custom_llm_provider="openai", **client_kwargs, **fields
        )

    text = create_completion().choices[0].message.content
    assert "Paris" in text
    chunks = create_completion(stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    response = create_completion(response_format=Capital)
    assert Capital.model_validate_json(response.choices[0].message.content)

    clock_tool = {"type": "function", "function": {"name": "clock"}}
    response = create_completion(tools=[clock_tool], tool_choice=clock_tool)
    [call] = response.choices[0].message.tool_calls
    assert (call.function.name, call.function.arguments) == ("clock", "{}")
    with pytest.raises(litellm.ContextWindowExceededError):
        create_completion([{"role": "user", "content": "word " * 2000}])
